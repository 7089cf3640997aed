"""A callback that turns the evaluator's episodes into a dataset."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from rollhouse.data.writer import DatasetWriter
from rollhouse.engine.env import Step
from rollhouse.engine.infos import LATE_FIELDS, info_arrays
from rollhouse.engine.spaces import Arrays, to_arrays
from rollhouse.training.evaluator import Episode, EpisodeCallback


@dataclass
class _Trajectory:
    obs: list[Arrays] = field(default_factory=list)
    infos: list[Arrays] = field(default_factory=list)
    taken: list[Arrays] = field(default_factory=list)


class Recorder(EpisodeCallback):
    """Writes episodes in the order of their indices, so that a dataset doesn't depend on the size of the batch."""

    def __init__(self, writer: DatasetWriter) -> None:
        self._writer = writer
        self._trajectories: dict[int, _Trajectory] = {}
        self._finished: dict[int, Episode] = {}
        self._written = 0

    def started(self, rows: dict[int, int], step: Step) -> None:
        self._trajectories |= {index: _Trajectory() for index in rows.values()}
        self._record_observation(rows, step)

    def stepped(self, rows: dict[int, int], actions: Tensor, step: Step) -> None:
        self._record_observation(rows, step)
        flags = {"terminations": step.terminated, "truncations": step.truncated}
        taken = to_arrays({"actions": actions, "rewards": step.reward} | flags)
        for row, index in rows.items():
            self._trajectories[index].taken.append(_row(taken, row))

    def finished(self, episode: Episode) -> None:
        self._finished[episode.index] = episode
        while self._written in self._finished:
            self._write(self._finished.pop(self._written), self._trajectories.pop(self._written))
            self._written += 1

    def _record_observation(self, rows: dict[int, int], step: Step) -> None:
        obs, infos = to_arrays(step.obs), info_arrays(step)
        for row, index in rows.items():
            self._trajectories[index].obs.append(_row(obs, row))
            self._trajectories[index].infos.append(_row(infos, row))

    def _write(self, episode: Episode, trajectory: _Trajectory) -> None:
        taken = _stacked(trajectory.taken)
        taken["truncations"][-1] = not taken["terminations"][-1]  # the evaluator cuts endless episodes itself
        options = None if episode.task is None else {"task": episode.task}
        self._writer.add(episode.seed, options, _stacked(trajectory.obs), _stacked(trajectory.infos), taken)


def _row(arrays: Arrays, row: int) -> Arrays:
    return {name: array[row].copy() for name, array in arrays.items()}


def _stacked(rows: list[Arrays]) -> Arrays:
    """A field that began late is blank in the rows before."""
    return {
        name: np.stack([row[name] if name in row else np.full_like(last, LATE_FIELDS[name]) for row in rows])
        for name, last in rows[-1].items()
    }
