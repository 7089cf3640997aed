"""The zero-shot planner for LangRearrange: a language model is prompted for actions, and nothing is trained."""
