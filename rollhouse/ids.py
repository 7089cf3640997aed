"""The ids of the native envs. Entry points are strings, so registering imports nothing heavy."""

from itertools import product
from typing import Any, NamedTuple

import gymnasium as gym


class Native(NamedTuple):
    """What is known of a native env without importing it."""

    batched: str  # the class, below `rollhouse.envs`
    max_episode_steps: int | None  # what Gymnasium's spec says; a test holds it equal to the env's own
    kwargs: dict[str, Any] = {}
    reward_threshold: float | None = None
    test_kwargs: dict[str, Any] = {}  # the arguments that choose its test tasks, on which `eval` scores it
    task_filters: tuple[str, ...] = ()  # the arguments that narrow a task set
    export: str = "export.gymnasium"  # the module, below `rollhouse.envs`, with Gymnasium's two entry points

    @property
    def reference(self) -> str:
        return f"rollhouse.envs.{self.batched}"


_REARRANGE = Native(
    "rearrange.env:LangRearrange", 32, test_kwargs={"split": "test"}, task_filters=("families", "instructions")
)
NATIVE_ENVS = {
    "LangRearrange-v0": _REARRANGE,
    "LangRearrangeText-v0": _REARRANGE._replace(
        batched="rearrange.text_env:LangRearrangeText", export="rearrange.text_gym"
    ),
    "rollhouse/CartPole-v1": Native("classic.cartpole:CartPole", 500, reward_threshold=475.0),
    "rollhouse/Pendulum-v1": Native("classic.pendulum:Pendulum", 200),
    "rollhouse/MatrixGame-v0": Native("teams.matrix_game:MatrixGame", 1),
    "rollhouse/Spread-v0": Native("teams.spread:Spread", 25),
    "rollhouse/Reference-v0": Native("teams.reference:Reference", 25),
    "rollhouse/SpeakerListener-v0": Native("teams.speaker_listener:SpeakerListener", 25),
    "rollhouse/Skirmish-v0": Native("teams.skirmish:Skirmish", 100),
    "rollhouse/Evacuation-v0": Native("teams.evacuation:Evacuation", 10),
    **{
        f"rollhouse/Safe{robot}{task}{level}-v0": Native(
            "safe.env:SafeNavigation", 1000, {"robot": robot.lower(), "task": task.lower(), "level": level}
        )
        for robot, task, level in product(("Point", "Car"), ("Goal", "Button", "Push"), (1, 2))
    },
    "rollhouse/Corridor-v0": Native("corridor:Corridor", 80),
    "rollhouse/Detour-v0": Native("detour:Detour", 30),
    "rollhouse/Orbit-v0": Native("marginal.orbit:Orbit", 1000),
    "rollhouse/LinearCliff-v0": Native("marginal.linear_cliff:LinearCliff", 1000),
    "rollhouse/RandomMDP-v0": Native("federated.random_mdp:RandomMDP", 1000),
    "rollhouse/ContinuousMDP-v0": Native("federated.continuous_mdp:ContinuousMDP", 1000),
    "rollhouse/BurgersControl-v0": Native("burgers:BurgersControl", 32),
    "rollhouse/Roundabout-v0": Native("roundabout:Roundabout", 40),
    "rollhouse/SpatialTreatment-v0": Native("spatial.env:SpatialTreatment", 1),
}
# The env arguments that choose a task set, and those that narrow it. Choosing another set drops the filters too.
TASK_SETS = ("tasks", "split")
TASK_FILTERS = tuple(dict.fromkeys(name for native in NATIVE_ENVS.values() for name in native.task_filters))


def register_ids() -> None:
    """Register `NATIVE_ENVS` with Gymnasium."""
    for env_id, native in NATIVE_ENVS.items():
        if env_id not in gym.registry:
            gym.register(
                env_id,
                entry_point=f"rollhouse.envs.{native.export}:make_single",
                vector_entry_point=f"rollhouse.envs.{native.export}:make_vector",
                kwargs={"batched": native.reference, **native.kwargs},
                max_episode_steps=native.max_episode_steps,
                reward_threshold=native.reward_threshold,
            )
