"""What a method of `rollhouse tune` supplies. All that it knows between trials is in the log, so it can resume."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

from rollhouse.agents.evaluation import prepare
from rollhouse.agents.training import resume, train
from rollhouse.agents.tuning.space import Point, SearchFile, Space
from rollhouse.engine.evaluator import Episode, run_episodes, spread_tasks
from rollhouse.runs.directory import CONFIG, Run
from rollhouse.runs.plots import Panel

Trial = dict[str, Any]  # a proposal, with its `trial` number and `seconds`, and either its outcome or an `error`


def succeeded(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if "error" not in trial]


class Search(ABC):
    File: ClassVar[type[SearchFile]] = SearchFile
    score_name = "return"

    def __init__(self, file: Any, path: Path, folder: Path) -> None:
        """Checks all that it can of the `file`, which was read from `path`. It writes nothing."""
        self.file, self.folder = file, folder

    @abstractmethod
    def propose(self, trials: Sequence[Trial]) -> Trial | None:
        """The next trial, with a `point`; or None if there is nothing left to try."""

    @abstractmethod
    def run(self, proposal: Trial, trials: Sequence[Trial]) -> Trial:
        """Its outcome, with a `score`."""

    def best(self, trials: Sequence[Trial]) -> tuple[dict[str, Any], list[str]]:
        """The config to recommend, and lines that say why. At least one of the trials has succeeded."""
        trial = max(succeeded(trials), key=lambda trial: trial["score"])
        lines = [f"best: {described(trial['point'])}, with a {self.score_name} of {trial['score']:.4g}"]
        return self.config_of(trial), lines + [f"its policy is {self.folder / trial['run']}"] * ("run" in trial)

    def config_of(self, trial: Trial) -> dict[str, Any]:
        return self.file.config_at(trial["point"])

    def panels(self, trials: Sequence[Trial]) -> list[Panel]:
        numbers, scores = ([trial[key] for trial in succeeded(trials)] for key in ("trial", "score"))
        lines = {"each": (numbers, scores), "best so far": (numbers, [*accumulate(scores, max)])}
        return [Panel("trial", self.score_name, lines)]

    def checked_space(self, **more: Any) -> Space:
        space = Space(self.file.space)
        for point in space.extremes():
            self.file.config_at(point, **more)
        return space

    def trained(self, name: str, config: dict[str, Any]) -> Run:
        """The run of that name in the search's folder, begun or carried on to the config's steps."""
        path = self.folder / name
        settings: dict[str, Any] = config | {"eval_episodes": 0, "max_minutes": 0}
        if (path / CONFIG).exists():
            return resume(path, config["steps"], progress=False)
        return train(settings.pop("agent"), out=path, preset=self.file.preset or None, progress=False, **settings)


def play(run: Run | str, episodes: int, seed: int, **options: Any) -> list[Episode]:
    with prepare(run, episodes=episodes, **options) as setup:
        return run_episodes(setup.env, setup.policy, episodes, seed, tasks=spread_tasks(setup.env, episodes))


def mean_return(run: Run, episodes: int, seed: int) -> float:
    played = play(run, episodes, seed, env_kwargs=run.settings["eval_env_kwargs"], device=run.settings["device"])
    return sum(episode.total_reward for episode in played) / episodes


def described(point: Point) -> str:
    return ", ".join(f"{name} = {value}" for name, value in point.items())


class RandomSearch(Search):
    """Trains at each point of a Sobol sequence."""

    def __init__(self, file: SearchFile, path: Path, folder: Path) -> None:
        super().__init__(file, path, folder)
        self.points = self.checked_space().points(4096, file.seed)

    def propose(self, trials: Sequence[Trial]) -> Trial | None:
        return {"point": self.points[len(trials)]} if len(trials) < len(self.points) else None

    def run(self, proposal: Trial, trials: Sequence[Trial]) -> Trial:
        run = self.trained(name := f"runs/{len(trials)}", self.file.config_at(proposal["point"]))
        return {"score": mean_return(run, self.file.episodes, self.file.seed), "run": name}
