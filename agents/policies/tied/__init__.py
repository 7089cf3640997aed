"""A LangRearrange policy whose action scores are tied to the names of objects and places."""
