"""Reinforcement-learning environments and agents on one batched tensor engine.

Importing this module only registers the Gymnasium ids. Everything else loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollhouse.ids import register_ids

if TYPE_CHECKING:
    from rollhouse.agents.fitting.fit import fit, load_model
    from rollhouse.agents.handover.fitting import fit_hand_over
    from rollhouse.agents.handover.stored import load_hand_over
    from rollhouse.agents.loading import load
    from rollhouse.agents.training import resume, train
    from rollhouse.agents.transfer.merging import merge
    from rollhouse.agents.tuning.tune import tune
    from rollhouse.engine.agent import Agent, Decision, Policy, Rollout
    from rollhouse.engine.capture import captured, fused
    from rollhouse.engine.check import check
    from rollhouse.engine.env import BatchedEnv, Step, Wrapper
    from rollhouse.engine.native import NativeEnv, Outcome
    from rollhouse.envs.registry import make
    from rollhouse.errors import RollhouseError
    from rollhouse.runs.config import Config, setting

__version__ = "0.1.0"
__all__ = [
    "Agent",
    "BatchedEnv",
    "Config",
    "Decision",
    "NativeEnv",
    "Outcome",
    "Policy",
    "RollhouseError",
    "Rollout",
    "Step",
    "Wrapper",
    "captured",
    "check",
    "fit",
    "fit_hand_over",
    "fused",
    "load",
    "load_hand_over",
    "load_model",
    "make",
    "merge",
    "resume",
    "setting",
    "train",
    "tune",
]

_HOMES = {
    "Agent": "engine.agent",
    "BatchedEnv": "engine.env",
    "Config": "runs.config",
    "Decision": "engine.agent",
    "NativeEnv": "engine.native",
    "Outcome": "engine.native",
    "Policy": "engine.agent",
    "RollhouseError": "errors",
    "Rollout": "engine.agent",
    "Step": "engine.env",
    "Wrapper": "engine.env",
    "captured": "engine.capture",
    "check": "engine.check",
    "fit": "agents.fitting.fit",
    "fit_hand_over": "agents.handover.fitting",
    "fused": "engine.capture",
    "load": "agents.loading",
    "load_hand_over": "agents.handover.stored",
    "load_model": "agents.fitting.fit",
    "make": "envs.registry",
    "merge": "agents.transfer.merging",
    "resume": "agents.training",
    "setting": "runs.config",
    "train": "agents.training",
    "tune": "agents.tuning.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollhouse' has no attribute {name!r}")
    return getattr(import_module(f"rollhouse.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_ids()
