"""LLM judges, which compare two texts under a goal, and tests of their accuracy and sycophancy."""

from rollhouse.llm_bridges.judges.audit import Audit, audit_judge, audit_scorer
from rollhouse.llm_bridges.judges.check import Scorecard, check_judge
from rollhouse.llm_bridges.judges.gold import GoldPair, read_llmbar
from rollhouse.llm_bridges.judges.judge import STRATEGIES, Judge, Pair, Verdict, open_judge

__all__ = [
    "STRATEGIES",
    "Audit",
    "GoldPair",
    "Judge",
    "Pair",
    "Scorecard",
    "Verdict",
    "audit_judge",
    "audit_scorer",
    "check_judge",
    "open_judge",
    "read_llmbar",
]
