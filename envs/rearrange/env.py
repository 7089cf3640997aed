"""LangRearrange-v0: a one-armed robot follows an English instruction in an apartment, by choosing among 70 skills."""

import copy
import math
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.measures import Measure
from rollhouse.engine.native import NativeEnv, Outcome
from rollhouse.engine.tensors import Tensors, on_host
from rollhouse.engine.text import Utf8Text
from rollhouse.envs.rearrange.appearances import NOVEL_SPLIT, Appearances, variants_needed
from rollhouse.envs.rearrange.captions import Captions
from rollhouse.envs.rearrange.device import DeviceDynamics
from rollhouse.envs.rearrange.dynamics import INVALID_ACTIONS, STEPS, TALLIES, WRONG_OBJECTS, Dynamics, Rules
from rollhouse.envs.rearrange.experts import EXPERTS
from rollhouse.envs.rearrange.goal_pictures import GoalScenes
from rollhouse.envs.rearrange.host import HostDynamics
from rollhouse.envs.rearrange.needs import training_needs, with_needs
from rollhouse.envs.rearrange.scene.camera import Camera, Scene
from rollhouse.envs.rearrange.scene.looks import PLAIN, read_looks
from rollhouse.envs.rearrange.scene.variants import DRAWN
from rollhouse.envs.rearrange.symbolic import SymbolicObserver
from rollhouse.envs.rearrange.tasks.files import read_tasks
from rollhouse.envs.rearrange.tasks.splits import chosen_families, shipped_tasks
from rollhouse.envs.rearrange.tasks.table import INSTRUCTION_BYTES
from rollhouse.envs.rearrange.text_view import views, whole_text
from rollhouse.envs.rearrange.world import ACTIONS, CATEGORIES, MAX_STEPS, SPOTS, START_POSES
from rollhouse.errors import InputError, unknown_name
from rollhouse.llm_bridges.captions import CAPTION

RENDERERS = ("native", "habitat")
RENDER_SIZE = 448
UNSEEN_SPLITS = (  # the paper's total
    *("rephrasing", "referring_expressions", "context", "irrelevant_text", "spatial_relationships", "novel_objects"),
    *("multiple_rearrangements", "multiple_objects", "conditional_instructions"),
)


class LangRearrange(NativeEnv):
    """A robot in an apartment follows an English instruction, from its camera.

    docs/rearrange.md describes the arguments, the observations and the rewards.
    """

    max_episode_steps = MAX_STEPS
    render_modes = ("rgb_array", "top_down", "ansi")
    render_fps = 2
    episode_measures = (
        Measure("first_try", is_rate=True, leads=True),
        Measure("path_weighted_success", is_rate=True),
        Measure("invalid_actions", bounds=(0, math.inf)),
        Measure("wrong_objects_moved", bounds=(0, math.inf)),
    )
    split_totals = {"unseen": UNSEEN_SPLITS}

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        *,
        split: str = "train",
        tasks: str | os.PathLike[str] | None = None,
        families: str | Sequence[str] | None = None,
        instructions: int | None = None,
        resolution: int = 64,
        rgb: bool = True,
        depth: bool = False,
        segmentation: bool = False,
        boxes: bool = False,
        symbolic: bool = False,
        action_mask: bool = False,
        fatal_invalid: bool = False,
        require_stop: bool = False,
        penalties: bool = False,
        strict: bool = False,
        captions: bool = False,
        goal_picture: bool = False,
        looks: str = "fixed",
        textures: str | os.PathLike[str] | None = None,
        assets: str | os.PathLike[str] | None = None,
        renderer: str = "native",
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        self._layers = {"depth": depth, "segmentation": segmentation, "boxes": boxes}
        rules = Rules(fatal_invalid, require_stop, penalties, strict)
        switches = {"rgb": rgb, "symbolic": symbolic, "action_mask": action_mask, **self._layers, **rules._asdict()}
        for name, value in (switches | {"captions": captions, "goal_picture": goal_picture}).items():
            if not isinstance(value, bool | np.bool_):
                raise InputError(f"{name} must be true or false, not {value!r}")
        if renderer not in RENDERERS:
            raise unknown_name("renderer", renderer, RENDERERS)
        if not isinstance(looks, str) or looks not in DRAWN:
            raise unknown_name("looks", looks, DRAWN)
        self._rgb, self._action_mask, self._renderer = rgb, action_mask, renderer
        self.capturable = renderer == "native"

        chosen = chosen_families(families)
        step_limit = max(MAX_STEPS, max_episode_steps or 0) - require_stop
        found = shipped_tasks(split, chosen, instructions) if tasks is None else read_tasks(tasks, step_limit)
        self._tasks, needs = (found, training_needs(found)) if tasks is None and split == "train" else with_needs(found)
        self.task_splits = self._tasks.splits
        self._looks = read_looks(textures, assets, variants_needed(self.task_splits, looks))
        if renderer != "native" and self._looks is not PLAIN:
            raise InputError(f"textures, assets, looks and the split {NOVEL_SPLIT} are for the native renderer")
        self._appearances = Appearances(self._tasks, looks, self.device) if self._looks.variants > 1 else None
        self._dynamics = DeviceDynamics(self._tasks.table, rules, self.device, needs)
        self._host_dynamics = HostDynamics(self._tasks.table, rules, needs)
        self._symbols = self._observer if symbolic else None
        self._captions = Captions(self.device) if captions else None
        self._goals = GoalScenes(self._tasks, self.device) if goal_picture else None
        pictured = rgb or goal_picture or any(self._layers.values())
        self._camera = self._make_camera(resolution, self.device) if pictured else None
        self._large_camera: Camera | None = None

        self.action_names = (*ACTIONS, "stop") if require_stop else ACTIONS
        self.action_space = spaces.Discrete(len(self.action_names))
        parts: dict[str, spaces.Space[Any]] = {"instruction": Utf8Text(INSTRUCTION_BYTES, self._tasks.characters)}
        if self._camera is not None:
            parts |= {name: part for name, part in self._camera.spaces(**self._layers).items() if rgb or name != "rgb"}
        if self._camera is not None and goal_picture:
            parts["goal_picture"] = self._camera.spaces()["rgb"]
        if self._symbols is not None:
            parts["symbolic"], self.state_space = self._symbols.view_space, self._symbols.state_space
        self.observation_space = spaces.Dict(parts)

    def task_record(self, task: int) -> dict[str, Any]:
        """Task number `task`, as a line of a task file holds it."""
        if not 0 <= task < len(self._tasks.splits):
            raise InputError(f"there is no task {task}: the env has {len(self._tasks.splits)} tasks")
        return copy.deepcopy(self._tasks.task(int(task)).record())

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        state = self._dynamics_for(key).begin(key, task)
        return state if self._appearances is None else state | {"sprites": self._appearances.draw(key, state["task"])}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        after, result = self._dynamics_for(key).advance(state, actions, key)
        tally = after["tally"].unbind(1)
        extras = {
            "task": state["task"],
            "invalid": result.invalid,
            "first_try": result.first_try,
            "path_weighted_success": result.path_weighted_success,
            "invalid_actions": tally[INVALID_ACTIONS],
            "wrong_objects_moved": tally[WRONG_OBJECTS],
        }
        if self._captions is not None:
            extras[CAPTION] = self._captions.of(actions, state["held"], result.invalid)
        return after, Outcome(result.reward, result.ended, success=result.success, extras=extras)

    def observe(self, state: Tensors) -> Tensors:
        obs = {"instruction": self._dynamics.table.instruction.index_select(0, state["task"])}
        sprites = state.get("sprites")
        if self._camera is not None and self._goals is not None:
            obs["goal_picture"] = self._camera.draw(self._goals.of(state["task"], state["apartment"]), sprites)["rgb"]
        if self._camera is not None and (self._rgb or any(self._layers.values())):
            obs |= self._camera.draw(_scene(state), sprites, **self._layers)
            if not self._rgb:
                del obs["rgb"]
        if self._symbols is not None:
            obs["symbolic"] = self._symbols.view(state)
        return {name: obs[name] for name in sorted(obs)}

    def symbolic_observation(self) -> tuple[Tensor, Tensor]:
        """The `instruction` and the `symbolic` view of the current state, even where the env doesn't observe that."""
        instructions = self._dynamics.table.instruction.index_select(0, self.state["task"])
        return instructions, self._observer.view(self.state)

    def legal_actions(self, state: Tensors) -> Tensor | None:
        return self._dynamics_for(state["task"]).legal(state) if self._action_mask else None

    def global_state(self, state: Tensors) -> Tensor | None:
        return None if self._symbols is None else self._symbols.state(state)

    def idle_extras(self, state: Tensors) -> Tensors:
        return {"task": state["task"].clone()}

    def expert_action(self, expert: str | None = None) -> Tensor:
        """The next actions of "planner" (the default), which knows everything, or of "search", which has to look."""
        if expert is not None and expert not in EXPERTS:
            raise unknown_name("expert", expert, EXPERTS)
        if not self.state:
            raise InputError("call reset() before expert_action()")
        return self._dynamics_for(self.state["task"]).expert_action(self.state, omniscient=expert != "search")

    def render(self, index: int = 0, mode: str = "rgb_array") -> NDArray[np.uint8] | str:
        if mode not in self.render_modes:
            raise unknown_name("render mode", mode, self.render_modes)
        if not self.state:
            raise InputError("call reset() before render()")
        if not 0 <= index < self.num_envs:
            raise InputError(f"there is no env {index}: the batch has {self.num_envs}")
        row = {name: tensor[index : index + 1] for name, tensor in self.state.items()}
        if mode == "ansi":
            instruction = self._tasks.task(int(row["task"])).instruction
            return whole_text(instruction, views(row, self._tasks.apartments)[0])
        row = {name: tensor.cpu() for name, tensor in row.items()}
        scene, sprites = _scene(row), row.get("sprites")
        self._large_camera = self._large_camera or self._make_camera(RENDER_SIZE, torch.device("cpu"))
        if mode == "top_down":
            return self._large_camera.top_down(scene, 0, RENDER_SIZE, sprites)
        return self._large_camera.draw(scene, sprites)["rgb"][0].numpy().copy()

    def load_state_dict(self, state: Tensors) -> None:
        if self._appearances is not None and "state.sprites" not in state:  # a task file's split had no effect then
            keys, tasks = (state[name].to(self.device) for name in ("clock.key", "state.task"))
            state = state | {"state.sprites": self._appearances.draw(keys, tasks % len(self._tasks.splits))}
        # The kernels index with these unchecked, and a task file may have changed since the state was saved.
        for name, size in self._index_ranges().items():
            if (saved := state.get(f"state.{name}")) is not None and not ((saved >= 0) & (saved < size)).all():
                raise InputError(f"the saved episodes don't fit this env's tasks: a {name} is out of range")
        if "state.tally" not in state:  # the first release kept none
            tally = torch.nn.functional.pad(state["clock.elapsed"][:, None], (STEPS, len(TALLIES) - 1))
            state = state | {"state.tally": tally}
        super().load_state_dict(state)

    def close(self) -> None:
        for camera in (self._camera, self._large_camera):
            if camera is not None and hasattr(camera, "close"):
                camera.close()

    @cached_property
    def _observer(self) -> SymbolicObserver:
        return SymbolicObserver(self._tasks.apartments, self.device)

    def _index_ranges(self) -> dict[str, int]:
        tasks, objects = self._tasks, len(CATEGORIES) + 1
        ranges = {"task": len(tasks.splits), "apartment": len(tasks.apartments), "plan_step": tasks.table.plan.shape[1]}
        ranges["sprites"] = len(CATEGORIES) * self._looks.variants + 1
        return ranges | {"spot": len(SPOTS) + START_POSES, "held": objects, "slots": objects}

    def _dynamics_for(self, tensor: Tensor) -> Dynamics | HostDynamics:
        return self._host_dynamics if on_host(tensor) else self._dynamics

    def _make_camera(self, resolution: int, device: torch.device) -> Camera:
        if self._renderer == "native":
            return Camera(self._tasks.apartments, resolution, device, self._looks)
        from rollhouse.envs.rearrange.scene.habitat_camera import HabitatCamera

        return HabitatCamera(self._tasks.apartments, resolution, device)


def _scene(state: Tensors) -> Scene:
    return Scene(state["apartment"], state["spot"], state["slots"], state["held"], state["open"])
