"""Choose episodes from an evaluation, and replay them to render clips."""

from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random

import numpy as np
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.agent import Policy
from rollhouse.engine.env import BatchedEnv, Step, Wrapper
from rollhouse.engine.spaces import as_dict, leaves
from rollhouse.engine.tensors import per_env
from rollhouse.engine.text import decode_text
from rollhouse.errors import InputError
from rollhouse.runs.report.content import Clip
from rollhouse.runs.report.film import MAX_FRAMES, Film
from rollhouse.runs.report.formats import number
from rollhouse.training.evaluator import Episode, EpisodeCallback, run_episodes

_FRAME_RATE = 30  # drawing more would only cost time: MuJoCo steps 125 times a second, and draws slowly
_LONGEST_ACTION = 12  # numbers shown of one action


def choose(episodes: Sequence[Episode], count: int) -> list[Episode]:
    """Successes and failures in turn, over as many splits as possible. Without successes, a spread of returns."""
    if all(episode.success is None for episode in episodes):
        ranked = sorted(episodes, key=lambda episode: -episode.total_reward)
        return [ranked[round(rank)] for rank in np.linspace(0, len(ranked) - 1, min(count, len(ranked)))]
    chosen: list[Episode] = []
    waiting = Random(0).sample(episodes, len(episodes))  # the first tasks of all splits tend to look alike
    while waiting and len(chosen) < count:
        shown, wanted = Counter(episode.split for episode in chosen), len(chosen) % 2 == 0
        chosen.append(min(waiting, key=lambda episode: (episode.success != wanted, shown[episode.split])))
        waiting.remove(chosen[-1])
    return chosen


def record(env: BatchedEnv, policy: Policy, episodes: Sequence[Episode], budget: int) -> Iterator[Clip]:
    """Clips of about `budget` bytes in all. Where a seed does not fix an episode, a clip tells of its own outcome."""
    mode = next((mode for mode in ("rgb_array", "ansi") if mode in env.render_modes), None)
    if mode is None:
        raise InputError("the env has no rgb_array or ansi render mode")
    frames = [min(episode.length + 1, MAX_FRAMES) for episode in episodes]
    for index, episode in enumerate(episodes):
        stride = max(1 + episode.length // (MAX_FRAMES - 1), round(env.render_fps / _FRAME_RATE))
        camera = _Camera(env, mode, budget * frames[index] // sum(frames[index:]), stride)
        tasks = None if episode.task is None else [episode.task]
        (replay,) = run_episodes(_Seeded(env, episode.seed), policy, 1, callbacks=[camera], tasks=tasks)
        film, speed = camera.film, max(env.render_fps, 1)
        yield Clip(film.frames, mode == "rgb_array", speed, replay.success, camera.instruction, replay.split)
        budget -= film.size


def describe_action(env: BatchedEnv, action: Tensor) -> str:
    """One env's action as a caption: its name, or its first numbers."""
    if action.dim() == 0 and env.action_names is not None and isinstance(env.action_space, spaces.Discrete):
        return env.action_names[int(action) - int(env.action_space.start)]
    values = action.flatten().tolist()
    written = [
        number(round(value, 2)) if isinstance(value, float) else str(value) for value in values[:_LONGEST_ACTION]
    ]
    return f"action {', '.join(written)}{', …' * (len(values) > _LONGEST_ACTION)}"


class _Seeded(Wrapper):
    def __init__(self, env: BatchedEnv, seed: int) -> None:
        super().__init__(env)
        self.seed = seed

    def reset(
        self, *, seed: int | Tensor | None = None, mask: Tensor | None = None, task: Tensor | None = None
    ) -> Step:
        return self.env.reset(seed=self.seed, mask=mask, task=task)


class _Camera(EpisodeCallback):
    """Films the one episode in row 0."""

    film: Film

    def __init__(self, env: BatchedEnv, mode: str, budget: int, stride: int) -> None:
        self.env, self.mode, self.budget, self.stride = env, mode, budget, stride
        self.instruction: str | None = None

    def started(self, rows: dict[int, int], step: Step) -> None:
        self.film = Film(lambda: self.env.render(0, self.mode), self.budget, self.stride)
        for key, space in leaves(self.env.observation_space).items():
            if isinstance(space, spaces.Text) and (self.instruction is None or key == "instruction"):
                text = as_dict(step.obs)[key][0].cpu().numpy()
                self.instruction = decode_text(text[0] if self.env.team else text)

    def stepped(self, rows: dict[int, int], actions: Tensor, step: Step) -> None:
        action = describe_action(self.env, actions[0])
        if "invalid" in step.extras and step.extras["invalid"][0].all():
            action += " (invalid)"
        self.film.add(action, float(per_env(step.reward)[0]), last=bool(step.done[0]))
