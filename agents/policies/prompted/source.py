"""`rollhouse eval prompted:MODEL`."""

from typing import Any

from rollhouse.agents.policies.prompted.planner import PromptedPlanner
from rollhouse.engine.agent import Policy
from rollhouse.engine.env import BatchedEnv
from rollhouse.errors import InputError
from rollhouse.training.policy_source import PolicySource

# A model is fastest on a whole split's prompts at once, and a hosted one charges for each.
BATCH, MOST_TASKS_BY_DEFAULT = 1024, 10_000


class PromptedSource(PolicySource):
    """Opens a `PromptedPlanner`, and reports its counts of replies."""

    def batch_size(self, default: int, is_native: bool) -> int:
        return min(self.episodes or BATCH, BATCH) if is_native else default

    def open(self, env: BatchedEnv, env_id: str, env_kwargs: dict[str, Any]) -> tuple[BatchedEnv, Policy]:
        if self.episodes is None and (count := len(env.task_splits or ())) > MOST_TASKS_BY_DEFAULT:
            raise InputError(
                f"that would prompt the model for all {count:,} tasks; give --episodes, "
                """or choose fewer, as with --env-kwargs '{"split": "test"}'"""
            )
        if self.options.get("url") is None:
            self.options.setdefault("device", env.device)
        self._planner = PromptedPlanner(self.argument, env, bool(env_kwargs.get("fatal_invalid")), **self.options)
        return self._planner.env, self._planner

    def close(self) -> None:
        self._planner.backend.close()

    def summary(self) -> dict[str, Any]:
        return {"planner": self._planner.counts}

    def notes(self) -> list[str]:
        counts = (f"{name.replace('_', ' ')} {count:,}" for name, count in self._planner.counts.items())
        return [f"planner: {', '.join(counts)}"]
