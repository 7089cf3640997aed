"""The five further splits of 100 tasks, which "test" and "validation" leave out, as the paper has no such splits."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import count, islice

from rollhouse.envs.rearrange.tasks.draws import Draws
from rollhouse.envs.rearrange.tasks.evaluation import STAGES, TASKS_PER_SPLIT, evaluation_tasks
from rollhouse.envs.rearrange.tasks.landmarks import landmark_tasks
from rollhouse.envs.rearrange.tasks.scripts import enact
from rollhouse.envs.rearrange.tasks.staging import CONTAINERS, Stage
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.tasks.wording import FURNITURE, THINGS, templates
from rollhouse.envs.rearrange.world import CATEGORIES, SURFACES

_ROLES = {
    "x y": [name for name in CATEGORIES if THINGS[name].it == "it"],  # scissors would need other verbs
    "c d": CONTAINERS,
    "drawer other": CONTAINERS[1:],
    "s t": (*SURFACES, "chair"),
}


def scripted_task(stage: str, split: str, index: int, text: str, script: str) -> Task:
    """The task that a script describes, in one of the stage's apartments. It has no id or split yet."""
    draft = Stage(stage, split, index)
    draft.apartment = STAGES[stage][index % len(STAGES[stage])]
    enact(draft, script)
    return draft.task(text, id="", split="", family=split)


def _containers(stage: str) -> Iterator[Task]:
    wordings = templates("containers")[stage]
    for index in count():
        text, *scripts = wordings[index % len(wordings)]
        draws = Draws(stage, "container roles", index)
        roles = {
            role: name
            for two, pool in _ROLES.items()
            for role, name in zip(two.split(), draws.shuffled(pool), strict=False)
        }
        text = text.format_map({role: (THINGS | FURNITURE)[name] for role, name in roles.items()})
        for script in scripts:
            filled = "".join(roles.get(word, word) for word in re.split(r"(\W)", script))
            yield scripted_task(stage, "containers", index, text, filled)


def _free_wording(stage: str) -> Iterator[Task]:
    for index, (text, script) in enumerate(templates("free_wording")[stage]):
        yield scripted_task(stage, "free_wording", index, text, script)


_LANDMARKS = {"with_object": 20, "from_object": 24, "side_of_object": 24, "sort": 16, "far": 16}

EXTRA_SPLITS: dict[str, Callable[[str], Iterable[Task]]] = {
    "containers": _containers,
    "landmarks": partial(landmark_tasks, shares=_LANDMARKS),
    "spatial_hard": partial(landmark_tasks, shares={"side": 40, "two_sides": 60}),
    "free_wording": _free_wording,
    "novel_looks": partial(evaluation_tasks, split="novel_looks"),
}


@cache
def extra_tasks(stage: str, split: str) -> tuple[Task, ...]:
    """The tasks of one of `EXTRA_SPLITS`, for "validation" or "test"."""
    tasks = islice(EXTRA_SPLITS[split](stage), TASKS_PER_SPLIT)
    return tuple(replace(task, id=f"{stage}/{split}/{index}", split=split) for index, task in enumerate(tasks))
