"""Whether a task from a file can be done: at all, and within the step limit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from rollhouse.envs.rearrange.dynamics import Rules
from rollhouse.envs.rearrange.host import HostDynamics
from rollhouse.envs.rearrange.tasks.clauses import Clause, compile_goal, named_categories
from rollhouse.envs.rearrange.tasks.plans import find_plan
from rollhouse.envs.rearrange.tasks.table import TaskSet
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.world import HAND, RECEPTACLES, SLOTS
from rollhouse.errors import InputError

_CAPACITY = (*[SLOTS] * HAND, 1)


class TaskError(InputError):
    """An error in the task with index `task`."""

    def __init__(self, task: int, cause: str) -> None:
        super().__init__(cause)
        self.task = task


def feasible_clauses(task: Task) -> tuple[Clause, ...]:
    """The clauses of the goal that some arrangement of the task's objects meets. Raises if there are none."""
    names = named_categories(task.goal)
    counts = Counter(category for category, _ in task.objects)
    totals = [len(task.objects) - sum(counts[name] for name in names), *(counts[name] for name in names)]
    obstacles: dict[Clause, str | None] = {}

    def possible(clause: Clause) -> bool:
        if clause not in obstacles:
            obstacles[clause] = _obstacle(clause, ("some other category", *names), totals)
        return obstacles[clause] is None

    if clauses := compile_goal(task.goal, possible):
        return clauses
    cause = next(filter(None, obstacles.values()), "it contradicts itself")
    raise InputError(f"the goal is unreachable: {cause}")


def _obstacle(clause: Clause, names: Sequence[str], totals: Sequence[int]) -> str | None:
    demand = [0] * len(_CAPACITY)
    for kind in sorted({bound[0] for bound in clause.bounds}):
        low, high, total = [0] * len(_CAPACITY), list(_CAPACITY), totals[kind]
        for bounded, column, least, most in clause.bounds:
            if bounded == kind:
                low[column], high[column] = least, min(most, high[column])
        if sum(low) > total:
            return f"it needs {sum(low)} of {names[kind]}, and the scene has {total}"
        if (room := sum(high)) < total:
            return f"it leaves room for {room} of {names[kind]}, and the scene has {total}"
        # What the other places can't take has to be here.
        demand = [sofar + max(least, total - room + most) for sofar, least, most in zip(demand, low, high, strict=True)]
    for place, needed, capacity in zip((*RECEPTACLES, "hand"), demand, _CAPACITY, strict=True):
        if needed > capacity:
            return f"the {place} would have to hold {needed} objects, and has room for {capacity}"
    return None


def with_plans(tasks: TaskSet, goals: Sequence[tuple[Clause, ...]], step_limit: int) -> TaskSet:
    """Runs the planner on every task, and stores a plan for each that its rules don't finish in time.

    Raises `TaskError` for a goal that holds at the start, or that has no such plan.
    """
    dynamics, rows = HostDynamics(tasks.table, Rules()), torch.arange(len(goals))
    state = dynamics.begin(rows, rows)
    for task in rows[state["first_steps_left"] == 0].tolist():
        raise TaskError(task, "the goal is already true at the start")
    for _ in range(step_limit):
        state, result = dynamics.advance(state, dynamics.expert_action(state, omniscient=True), state["task"])
        state = {name: tensor[~result.success] for name, tensor in state.items()}
        if result.success.all():
            return tasks

    plans = torch.full((len(goals), step_limit + 1), -1, dtype=torch.int8)
    for task in state["task"].tolist():
        try:
            plan = find_plan(tasks.task(task), goals[task], step_limit)
        except InputError as error:
            raise TaskError(task, str(error)) from None
        plans[task, : len(plan)] = torch.tensor(plan)
    return replace(tasks, table=tasks.table._replace(plan=plans))
