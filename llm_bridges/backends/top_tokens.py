"""Reading the log-probabilities of given answers from a server's `top_logprobs`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

TOP_TOKENS = 20  # the most that the API allows
_UNLISTED = -9999.0  # what some servers give a token outside those


def answer_log_probs(tokens: Sequence[Mapping[str, Any]], answers: Sequence[str]) -> tuple[float, ...] | None:
    """Each answer's log-probability, or None if none is listed. A missing one gets an upper bound."""
    listed = [(token["token"].strip(), float(token["logprob"])) for token in tokens]
    listed = [(text, value) for text, value in listed if _UNLISTED < value < math.inf]
    least = min(value for _, value in listed)
    found = [[value for text, value in listed if text and answer.startswith(text)] for answer in answers]
    if not any(found):
        return None
    if len(listed) == 1:  # then only the probability that is left over bounds the others
        least = min(least, math.log(max(-math.expm1(least), 1e-9)))
    return tuple(float(np.logaddexp.reduce(values)) if values else least for values in found)
