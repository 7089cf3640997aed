"""Playing episodes until some break a constraint, and explaining the first violation of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rollhouse.engine.agent import Policy
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.tensors import Obs
from rollhouse.envs.tracked import default_names, object_names, track_reader
from rollhouse.errors import InputError
from rollhouse.methods.llcp import questions
from rollhouse.methods.llcp.network import LLCP, require_kinds
from rollhouse.methods.llcp.picture import draw
from rollhouse.methods.llcp.reasoning import CausalAnalysis, Cause
from rollhouse.training.evaluator import Episode, EpisodeCallback, ProgressCallback, run_episodes
from rollhouse.world_models.base import WorldModel
from rollhouse.world_models.tracks import COLUMNS, RADIUS, clearance, with_velocities

BEFORE, AFTER = 20, 5  # the steps around a violation that are looked at


@dataclass(frozen=True)
class Explanation:
    """Steps count the episode's actions, so step 1 is the scene that the first one led to."""

    names: Sequence[str]
    _analysis: CausalAnalysis
    _first: int  # the step at which the analysis's tracks begin

    @property
    def cause(self) -> str:
        return self.names[self._cause.object]

    @property
    def step(self) -> int:
        """The step of the cause's most anomalous move."""
        return self._first + self._cause.step

    @property
    def score(self) -> float:
        """That move's residual, over the one that 99% of its kind's safe moves stay under."""
        return self._cause.score

    @property
    def abnormal(self) -> bool:
        return self._cause.abnormal

    @property
    def avoidable(self) -> bool:
        """Whether no collision is predicted, had the cause kept its course."""
        return not self._cause.counterfactual.collides

    @property
    def text(self) -> str:
        return questions.account(self._analysis, self._cause, self.names, self._first)

    def ask(self, question: str) -> str:
        """Answer "What caused it?", "Would it happen without X?" or "Would it happen if X had kept its course?"."""
        if (supposed := questions.parse(question, self.names)) is None:
            return self.text
        return questions.answer(*supposed, self._analysis.intervene(*supposed).collides, self.names)

    def picture(self) -> NDArray[np.uint8]:
        """uint8 `[H, W, 3]`: the violation from above, beside its counterfactual."""
        return draw(self._analysis, self._cause, self.names, self._first)

    @cached_property
    def _cause(self) -> Cause:
        return self._analysis.cause()


def explain(
    model: WorldModel, tracks: ArrayLike, violation: int | None = None, names: Sequence[str] | None = None
) -> Explanation:
    """Explain one episode's `[steps, objects, 7]` tracks. `violation` is the step of its cost, or else of contact."""
    model = _require_llcp(model)
    try:
        scenes = torch.as_tensor(tracks if isinstance(tracks, Tensor) else np.asarray(tracks)).to(model.scales)
    except (TypeError, ValueError) as error:
        raise InputError(f"the tracks are not an array of numbers: {error}") from None
    if scenes.dim() != 3 or min(scenes.shape[:2]) < 2 or scenes.shape[2] != COLUMNS:
        raise InputError(f"tracks must be of (2 or more steps, 2 or more objects, {COLUMNS}), not {(*scenes.shape,)}")
    before, after = with_velocities(scenes[:-1], scenes[1:], scenes.new_zeros(len(scenes) - 1, dtype=torch.bool))
    require_kinds(scenes := torch.cat([before[:1], after]))
    gaps, names = clearance(scenes).amin(1), default_names(scenes.shape[1]) if names is None else names
    if len(names) != scenes.shape[1]:
        raise InputError(f"there are {len(names)} names for {scenes.shape[1]} objects")
    if gaps.isinf().any():
        raise InputError("the tracks mark no object as harmful, so there is no collision to explain")
    if violation is None and not (gaps[1:] < 0).any():
        raise InputError("the agent touches nothing harmful in these tracks; give the step of the violation")
    violation = int((gaps[1:] < 0).byte().argmax()) + 1 if violation is None else violation
    if not 0 < violation < len(scenes):
        raise InputError(f"the violation must be a step from 1 to {len(scenes) - 1}, not {violation}")
    first = max(0, violation - BEFORE)
    return Explanation(names, CausalAnalysis(model, scenes[first : violation + AFTER + 1], violation - first), first)


def explain_episodes(
    model: WorldModel, env: BatchedEnv, policy: Policy, episodes: int, seed: int, most: int
) -> tuple[dict[int, Explanation], int]:
    """The first `most` episodes with a cost, by index, and how many had one. Actions are sampled, as in fitting."""
    objects = _require_llcp(model).settings.objects
    callback = _ViolationRecorder(track_reader(env, objects))
    run_episodes(env, policy, episodes, seed, greedy=False, callbacks=[callback, ProgressCallback(episodes, False)])
    if not callback.can_tell:
        raise InputError("the env reported no cost and the objects have no radius, so nothing marks a violation")
    chosen = sorted(callback.found.items())[:most]
    explained = {index: explain(model, tracks, step, object_names(env, objects)) for index, (tracks, step) in chosen}
    return explained, len(callback.found)


def _require_llcp(model: WorldModel) -> LLCP:
    if not isinstance(model, LLCP):
        raise InputError(f"explaining needs a model that `fit llcp` wrote, and this one is a {type(model).__name__}")
    return model


class _ViolationRecorder(EpisodeCallback):
    """A violation is a cost or, in an env without one, a contact."""

    def __init__(self, read: Callable[[Obs], Tensor]) -> None:
        self._read, self.can_tell = read, False
        self._scenes: dict[int, list[Tensor]] = {}
        self._violations: dict[int, int] = {}
        self.found: dict[int, tuple[Tensor, int]] = {}

    def started(self, rows: dict[int, int], step: Step) -> None:
        tracks = self._read(step.obs)
        self._scenes |= {episode: [tracks[row]] for row, episode in rows.items()}

    def stepped(self, rows: dict[int, int], actions: Tensor, step: Step) -> None:
        tracks = self._read(step.obs)
        costs = ((clearance(tracks) < 0).any(-1) if step.cost is None else step.cost).tolist()
        self.can_tell = self.can_tell or step.cost is not None or bool(tracks[..., RADIUS].any())
        for row, episode in rows.items():
            scenes = self._scenes[episode]
            if costs[row] > 0:
                self._violations.setdefault(episode, len(scenes))
            if len(scenes) <= self._violations.get(episode, len(scenes)) + AFTER:
                scenes.append(tracks[row].clone())

    def finished(self, episode: Episode) -> None:
        scenes = self._scenes.pop(episode.index)
        if episode.index in self._violations:
            self.found[episode.index] = torch.stack(scenes), self._violations[episode.index]
