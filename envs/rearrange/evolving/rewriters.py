"""Having a language model put an instruction in other words."""

import re
from collections.abc import Callable, Sequence

from rollhouse.llm_bridges.backends import Backend

# From plain instructions to as many texts that should ask for the same.
Rewriter = Callable[[Sequence[str]], Sequence[str]]

PROMPT = """Say the original in other words. Keep the names of all things and places, and add nothing.

Original: Move the kettle from the stove to the shelf.
Reworded: The kettle that is on the stove belongs on the shelf.

Original: I need a towel and a comb on the bench.
Reworded: Could you hunt out a towel and a comb, and lay both on the bench?

Original: {}
Reworded:"""
LEAKED = re.compile(r"\b(original|reworded|in other words|kettle|stove|shelf|towel|comb|bench)\b", re.IGNORECASE)
MAX_TOKENS = 64


def model_rewriter(backend: Backend) -> Rewriter:
    """A rewriter that prompts `backend`. A reply that is cut off becomes empty."""

    def rewrite(texts: Sequence[str]) -> list[str]:
        replies = backend.complete([PROMPT.format(text) for text in texts], max_tokens=MAX_TOKENS, stop="\n")
        return ["" if reply.cut else reply.text.strip().removeprefix("Reworded:").strip(' "') for reply in replies]

    return rewrite
