"""`rollhouse play --policy`: type an instruction, and watch a trained policy follow it."""

import itertools
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from rollhouse.api.config import one_run
from rollhouse.api.evaluation import prepare
from rollhouse.api.loading import LoadedPolicy
from rollhouse.cli.play_screen import Screen, action_name, typed_lines
from rollhouse.engine.env import BatchedEnv, Step, Wrapper
from rollhouse.engine.spaces import as_dict, leaves
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.text import encode_text, text_capacity
from rollhouse.errors import InputError, whole_number
from rollhouse.terminal import printable
from rollhouse.training.evaluator import FALLBACK_EPISODE_STEPS

IDLE_STEPS = 3
_HELP = f"""\
Type an instruction, and the robot follows it from where it stands. Your words have no goal to check, so it goes on \
until it stops, would undo its work, runs out of steps or gets nowhere for {IDLE_STEPS} steps; Ctrl-C halts it sooner.
Enter alone runs the task's own instruction from the start, and checks its goal.
back puts everything as it was, reset starts another episode, and quit ends the game."""


def play_with_policy(
    run: str,
    env: str | None,
    env_kwargs: Mapping[str, Any],
    seed: int,
    task: int | None,
    width: int | None,
    out: Path | None,
) -> None:
    """Load `run`, and have it follow typed instructions until the user quits."""
    one_run(run)  # `prepare` also takes experts, which would ignore what is typed
    with prepare(run, env, env_kwargs, episodes=1, device="cpu") as setup:
        batch = Instructed(setup.env)
        screen = Screen(batch, width, out)
        try:
            PolicyGame(batch, LoadedPolicy(setup.policy, EnvSpec.of(batch), batch.device), screen, seed, task).run()
        finally:
            screen.save()


class Instructed(Wrapper):
    """One env whose instruction can be replaced, in its observations and in its text view."""

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(env)
        self.typed: str | None = None
        self._encoded = torch.empty(0)

    def instruct(self, text: str) -> None:
        space = leaves(self.observation_space).get("instruction")
        if not isinstance(space, spaces.Text):
            raise InputError("This env takes no instruction. Press Enter to watch an episode.")
        text = text.encode(errors="replace").decode()  # a terminal's stray bytes arrive as surrogates
        self.typed, self._encoded = text, torch.from_numpy(encode_text([text], text_capacity(space)))

    def transform(self, step: Step) -> Step:
        return step if self.typed is None else replace(step, obs=as_dict(step.obs) | {"instruction": self._encoded})

    def render(self, index: int = 0, mode: str = "rgb_array") -> NDArray[np.uint8] | str:
        view = super().render(index, mode)
        if self.typed is None or not isinstance(view, str):
            return view
        others = [line for line in view.splitlines() if not line.startswith("Instruction: ")]
        return "\n".join([f"Instruction: {printable(self.typed)}", *others])


class _UndoDetector:
    """Tracks what the robot has done. With no goal to end the episode, a policy that tries alternatives undoes it."""

    def __init__(self) -> None:
        self._place = self._carried = ""
        self._delivered: set[tuple[str, str]] = set()
        self._doors: set[str] = set()  # those moved since an object last was

    def add(self, action: str) -> None:
        verb, _, name = action.partition(" ")
        if verb == "navigate":
            self._place = name
        elif verb == "pick":
            self._carried, self._doors = name, set()
        elif verb == "place":
            self._delivered.add((self._place, self._carried))
            self._doors = set()
        elif verb in ("open", "close"):
            self._doors.add(name)

    def undone_by(self, action: str) -> bool:
        verb, _, name = action.partition(" ")
        if verb == "pick":
            return (self._place, name) in self._delivered
        return verb in ("open", "close") and name in self._doors


class PolicyGame:
    """The prompt loop in which the user types instructions and the policy acts."""

    def __init__(self, env: Instructed, policy: LoadedPolicy, screen: Screen, seed: int, task: int | None) -> None:
        env.autoreset = False
        self._env, self._policy, self._screen, self._seed = env, policy, screen, whole_number("--seed", seed, 0)
        self._task = None if task is None else torch.tensor([task])
        self._begin()

    def run(self) -> None:
        print(_HELP)
        for typed in typed_lines():
            try:
                self._handle(typed)
            except InputError as error:
                print(printable(error))
            except KeyboardInterrupt:
                print("\nHalted.")

    def _handle(self, typed: str) -> None:
        command = typed.lower()
        if command in ("help", "?"):
            print(_HELP)
        elif command in ("back", "reset"):
            self._seed += command == "reset"
            self._begin()
        elif typed:
            self._env.instruct(typed)
            print(f"{self._follow()} Nothing checked whether it did as you asked.")
        else:
            self._begin()
            print(self._play_episode())

    def _begin(self) -> None:
        self._env.typed = None
        self._step = self._env.reset(seed=self._seed, task=self._task)
        self._screen.show(self._step)

    def _play_episode(self) -> str:
        self._policy.reset()
        total = 0.0
        for number in itertools.count(1):
            self._advance(number, self._policy.act(self._step))
            total += float(self._step.reward)
            if self._step.done:
                break
        outcome = "The episode is over" if self._step.success is None else "Success" if self._step.success else "Failed"
        return f"{outcome} after {number} step(s). Return {total:.2f}."

    def _follow(self) -> str:
        """The env's own ending and rewards belong to another instruction, so they are ignored."""
        self._policy.reset()
        self._step = self._env.transform(self._step)
        limit, idle = self._env.max_episode_steps or FALLBACK_EPISODE_STEPS, 0
        taken: set[str] = set()  # since the robot last changed something
        work = _UndoDetector()
        for number in range(1, limit + 1):
            choice = self._policy.act(self._step)
            action = action_name(self._env, choice)
            if work.undone_by(action):
                return "The robot has nothing left to do but undo its own work."
            self._advance(number, choice)
            if not self._step.extras.get("invalid"):
                work.add(action)
            idle = idle + 1 if action in taken or self._step.extras.get("invalid") else 0
            if action == "stop":
                return "The robot says that it is done."
            if idle == IDLE_STEPS:
                return f"The robot got nowhere for {IDLE_STEPS} steps."
            taken = taken | {action} if idle or action.startswith("navigate ") else {action}
        return f"The robot has used its {limit} steps."

    def _advance(self, number: int, action: torch.Tensor) -> None:
        if sys.stdout.isatty():
            time.sleep(1 / self._env.render_fps)
        self._step = self._env.step(action)
        self._screen.show(self._step)
        failed = " is not possible here" if self._step.extras.get("invalid") else ""
        print(f"Step {number}: {action_name(self._env, action)}{failed}.")
