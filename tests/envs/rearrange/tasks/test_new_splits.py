"""The `open` split, and the five that "extra" gathers."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from functools import cache
from random import Random

import pytest
import rearrange_reference as reference
import torch

from rollhouse.envs.rearrange.dynamics import Rules
from rollhouse.envs.rearrange.env import LangRearrange
from rollhouse.envs.rearrange.evolving.checker import skeleton
from rollhouse.envs.rearrange.host import HostDynamics
from rollhouse.envs.rearrange.scene.apartments import TRAIN_APARTMENTS, neighbours
from rollhouse.envs.rearrange.scene.camera import Camera, Scene
from rollhouse.envs.rearrange.scene.labels import CLASS_IDS
from rollhouse.envs.rearrange.tasks.clauses import facts
from rollhouse.envs.rearrange.tasks.evaluation import SPLITS, STAGES
from rollhouse.envs.rearrange.tasks.extra import EXTRA_SPLITS, extra_tasks
from rollhouse.envs.rearrange.tasks.open_set.generation import numbered_tasks, open_set
from rollhouse.envs.rearrange.tasks.open_set.grammar import entries, expand
from rollhouse.envs.rearrange.tasks.open_set.operators import OPERATORS
from rollhouse.envs.rearrange.tasks.parsing import parse_task
from rollhouse.envs.rearrange.tasks.splits import held_out_tasks
from rollhouse.envs.rearrange.tasks.table import tabulate
from rollhouse.envs.rearrange.tasks.wording import templates
from rollhouse.envs.rearrange.world import ACTIONS, CATEGORIES, MAX_STEPS, RECEPTACLES, SPOTS

PICKS = torch.tensor([action.startswith("pick") for action in (*ACTIONS, "stop")])


@cache
def some_open_tasks():
    return list(numbered_tasks(3000).values())


def extra(stage):
    return [task for split in EXTRA_SPLITS for task in extra_tasks(stage, split)]


SETS = {"open": some_open_tasks, "test": lambda: extra("test"), "validation": lambda: extra("validation")}


def fingerprint(tasks):
    return hashlib.sha256(json.dumps([task.record() for task in tasks]).encode()).hexdigest()[:16]


def picks_of_expert(table, omniscient):
    """Under the hardest rules, where every task must be solved and stopped in time, with no invalid action."""
    dynamics, rows = HostDynamics(table, Rules(fatal_invalid=True, require_stop=True)), torch.arange(len(table.slots))
    state, picks = dynamics.begin(rows, rows), torch.zeros_like(rows)
    assert state["first_steps_left"].all()
    for _ in range(MAX_STEPS):
        actions = dynamics.expert_action(state, omniscient)
        picks[state["task"]] += PICKS[actions]
        state, result = dynamics.advance(state, actions, state["task"])
        assert torch.equal(result.ended, result.success)
        state = {name: tensor[~result.ended] for name, tensor in state.items()}
    assert not len(state["task"])
    return picks


def shared_templates(instructions):
    tests = (task for stage in STAGES for split in (*SPLITS, *EXTRA_SPLITS) for task in held_out_tasks(stage, split))
    held_out = {skeleton(task.instruction) for task in tests}
    looks = [
        text
        for stage in STAGES
        for each in templates(stage)["referring_expressions"]["looks"].values()
        for text in each
    ]
    return [text for text in instructions if skeleton(text) in held_out or any(each in text for each in looks)]


def destination(task):
    return next(e["at"] for fact, e in facts(task.goal) if fact == "on" and (e["object"], e["at"]) not in task.objects)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("open", "06e4aa3177ef4ab9"), ("test", "8e954d49f237da4e"), ("validation", "9a1834f38398fddd")],
)
def test_the_tasks_are_pinned(name, expected):
    assert fingerprint(SETS[name]()) == expected


@pytest.mark.parametrize("name", SETS)
def test_the_searching_expert_solves_every_task_with_the_planners_picks(name):
    table = tabulate(SETS[name]()).table
    assert torch.equal(picks_of_expert(table, omniscient=False), picks_of_expert(table, omniscient=True))


@pytest.mark.parametrize("name", SETS)
def test_every_task_is_a_valid_line_of_a_task_file_in_finished_words(name):
    for task in SETS[name]()[:1000]:
        assert parse_task(task.record()) == task
        assert task.instruction.isprintable() and not re.search(r"[{}\[\]|]|<\w|  |,,|[?!][.,]", task.instruction)


@pytest.mark.parametrize("name", SETS)
def test_conditions_are_true_of_the_scene(name):
    checks = [(task, part) for task in SETS[name]() if task.condition for part in task.condition["all"]]
    facts_of_scenes = [(task, part) for task, part in checks if "robot_at" not in part]
    assert len(facts_of_scenes) > 50
    assert all(reference.holds(part, reference.start_of(task.record())) for task, part in facts_of_scenes)


def test_open_shares_no_template_with_any_test_or_validation_split():
    assert shared_templates(["Shut a plum up in the fridge!"])
    assert shared_templates(task.instruction for task in some_open_tasks()) == []


@pytest.mark.slow
def test_the_whole_open_split_is_pinned_solved_and_shares_no_template():
    tasks = open_set()
    table, digest = tasks.table, hashlib.sha256()
    for _, tensor in sorted(table.tensors().items()):
        digest.update(tensor.numpy().tobytes())
    assert (len(tasks.splits), digest.hexdigest()[:16]) == (80_000, "44fd972fc06c6143")
    assert torch.equal(picks_of_expert(table, omniscient=False), picks_of_expert(table, omniscient=True))
    assert shared_templates(row.tobytes().rstrip(b"\0").decode() for row in table.instruction.numpy()) == []
    assert LangRearrange(split="open", rgb=False).task_record(2999) == some_open_tasks()[2999].record()


def test_open_covers_the_world_and_every_operator():
    tasks = some_open_tasks()
    goals = [operand for task in tasks for fact, operand in facts(task.goal) if fact == "on"]
    assert {goal["object"] for goal in goals} == set(CATEGORIES) and {goal["at"] for goal in goals} == set(RECEPTACLES)
    assert {goal["count"] for goal in goals} >= {1, 2, 3, "all"}
    assert {name for task in tasks for name in task.meta["operators"]} == set(OPERATORS)
    assert len({skeleton(task.instruction) for task in tasks}) > 0.9 * len(tasks)
    assert {task.apartment for task in tasks} <= {None, *TRAIN_APARTMENTS}


def test_no_name_or_description_in_open_stands_for_two_categories():
    meanings, random = defaultdict(set), Random(0).random
    for category, fields in entries("things").items():
        for entry in (entry for field in fields.values() for entry in field):
            pattern, _, rivals = entry.partition(" / ")
            assert set(rivals.split()) <= set(CATEGORIES)
            for _ in range(20):
                meanings[expand(pattern, random).lower()].add(category)
    assert [text for text, categories in meanings.items() if len(categories) > 1] == []


def test_what_open_says_to_leave_alone_is_in_the_goal():
    checked = 0
    for task in some_open_tasks():
        for name in re.findall(
            r"(?:[Dd]on't|[Dd]o not) (?:touch|disturb) (?:the|my|our|that) (\w+)(?:[.,;!]|$)", task.instruction
        ):
            if name in CATEGORIES:
                kept = [(e["object"], e["at"]) for fact, e in facts(task.goal) if fact == "on" and e["object"] == name]
                assert kept == [placement for placement in task.objects if placement[0] == name]
                checked += 1
    assert checked >= 3


@pytest.mark.parametrize("stage", STAGES)
def test_the_extra_splits_have_names_and_apartments_of_their_own(stage):
    env = LangRearrange(split=f"{stage}/extra", rgb=False)
    assert Counter(env.task_splits) == dict.fromkeys(EXTRA_SPLITS, 100)
    assert LangRearrange(split=f"{stage}/landmarks", rgb=False).task_record(0) == env.task_record(100)
    assert {task.apartment // 1000 for task in extra(stage)} == {STAGES[stage].start // 1000}


def test_test_and_validation_share_no_new_template():
    test, validation = (
        {skeleton(task.instruction) for task in extra(stage) if task.split != "novel_looks"} for stage in STAGES
    )
    assert not test & validation
    assert all(len({task.instruction for task in extra_tasks(stage, "free_wording")}) == 100 for stage in STAGES)


@pytest.mark.parametrize("stage", STAGES)
def test_neither_a_fixed_layout_nor_a_guess_of_the_side_answers_spatial_hard(stage):
    tasks, answered, scenes = extra_tasks(stage, "spatial_hard"), 0, defaultdict(set)
    for task in tasks:
        mark = task.condition["all"][0]["robot_at"]
        side = neighbours(task.apartment)[mark].index(destination(task))
        assert ("left", "right")[side] in task.instruction
        usual = Counter(filter(None, (neighbours(seed)[mark][side] for seed in TRAIN_APARTMENTS)))
        answered += usual.most_common(1)[0][0] == destination(task)
        scenes[task.apartment, task.objects].add(json.dumps(task.goal))
    assert answered <= 30  # a guess among the five other freestanding pieces gets 20
    assert Counter(map(len, scenes.values())) == {2: 20, 4: 15}


def test_the_camera_shows_each_answer_on_its_side_of_a_landmark():
    for task in extra_tasks("test", "spatial_hard")[::9] + extra_tasks("test", "landmarks")[44::6]:
        if " not " in task.instruction:
            continue
        beside = neighbours(task.apartment)
        marks = [e if fact == "robot_at" else e["at"] for fact, e in facts(task.condition)]
        mark = next(name for name in reversed(marks) if destination(task) in beside[name])
        answer, side = destination(task), beside[mark].index(destination(task))
        table, spot = tabulate([task]).table, torch.tensor([SPOTS.index(mark)])
        scene = Scene(torch.tensor([0]), spot, table.slots, torch.tensor([0]), table.open)
        classes = Camera((task.apartment,), 64).draw(scene, segmentation=True)["segmentation"][0, :, :, 0]
        assert (classes.chunk(2, 1)[side] == CLASS_IDS[answer]).sum() >= 30, task.id
