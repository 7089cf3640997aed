import json
from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rollhouse
from rollhouse.cli import main
from rollhouse.envs.rearrange import evolve_tasks, load_tasks, reword_tasks, save_tasks
from rollhouse.envs.rearrange.evolving.checker import matches, read, reworded, skeleton
from rollhouse.envs.rearrange.evolving.elimination import demonstrations, rejection_reason
from rollhouse.envs.rearrange.evolving.grammar import grammar, verbalise
from rollhouse.envs.rearrange.evolving.operators import OPERATORS
from rollhouse.envs.rearrange.evolving.rounds import _WORDINGS
from rollhouse.envs.rearrange.evolving.subgoals import Subgoal, same_goal, subgoals_of, with_subgoals
from rollhouse.envs.rearrange.tasks.families import arranged, on
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.rearrange.world import ACTIONS, HELD_OUT_CATEGORIES
from rollhouse.errors import InputError

SCENE = (("apple", "sofa"), ("cup", "sink"), ("pear", "tv_stand"), ("pear", "sink"), ("can", "left_counter"))
APPLE = Task("a", "mine", "Put the apple on the black table.", SCENE, arranged(on("apple", "black_table")))


@pytest.fixture(scope="module")
def first():
    return load_tasks("new_scenes")


@pytest.fixture(scope="module")
def evolved(first):
    return evolve_tasks(first, seed=1)


def test_three_tasks_become_fifteen_in_four_rounds(first):
    found = evolve_tasks(first[:3], rewriter=lambda texts: [f"Now: {text}" for text in texts])
    assert len(found.tasks) == len({task.id for task in found.tasks}) == 15
    assert sorted(task.meta["round"] for task in found.tasks if task.meta) == [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4]


def test_a_rewriter_that_echoes_the_parent_gains_nothing(first):
    found = evolve_tasks(first[:3], rewriter=lambda _: [task.instruction.upper() for task in first[:3]])
    assert sorted(found.tasks, key=lambda task: task.id) == first[:3]
    assert sum(found.outcomes.values(), start=type(found.outcomes["input"])()) == {"no_gain": 12}


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("The black table could use that apple, right now.", None),
        ("Put the apple in the sink.", "goal_mismatch"),
        ("Put the cup on the black table.", "goal_mismatch"),
        ("Don't put the apple on the black table.", "goal_mismatch"),
        ("Take the apple off the black table.", "goal_mismatch"),
        ("Move the apple from the sink to the black table.", "goal_mismatch"),
        ("Put the apple or the cup on the black table.", "goal_mismatch"),
        ("Put two apples on the black table.", "goal_mismatch"),
        ("Put the apple and the cup on the black table.", "goal_mismatch"),
        ("The, and of it.", "goal_mismatch"),
        (" ... ", "empty"),
        ("Sorry, no apple goes to the black table.", "refusal"),
        ("Reworded: apple to the black table.", "leaked_prompt"),
        ("Apple to the black table" + "!" * 256, "unfit_text"),
        ("Apple to the\0 black table", "unfit_text"),
        ("Supply the black table with an apple.", "evaluation_template"),
    ],
)
def test_faults_in_words(text, fault):
    assert rejection_reason(APPLE, text, APPLE.instruction) == fault


def test_the_checker_tells_roles_apart():
    assert read(APPLE, "Can you swap the cup in the sink with the apple on the sofa?") == [
        Subgoal("move", "cup", "sofa", "sink"),
        Subgoal("move", "apple", "sink", "sofa"),
    ]
    assert read(APPLE, "The sofa needs the can, and the sink an apple. Leave the cup alone.") == [
        Subgoal("move", "can", "sofa"),
        Subgoal("move", "apple", "sink"),
        Subgoal("keep", "cup", "sink"),
    ]


def test_what_the_words_reveal_follows_the_words():
    assert reworded(APPLE, "Move the apple from the sofa to the black table.").told == (("apple", "sofa"),)
    assert reworded(replace(APPLE, told=(("apple", "sofa"),)), "An apple to the black table.").told == ()


def test_one_pear_among_others_must_leave_its_place():
    task = with_subgoals(APPLE, subgoals := (Subgoal("move", "pear", "sofa", "sink"),))
    assert same_goal(task.goal, arranged(on("pear", "sofa"), {"not": on("pear", "sink")}))
    assert subgoals_of(task) == subgoals


def test_every_kept_task_matches_its_words_and_replays_to_success(evolved, tmp_path):
    new = [task for task in evolved.tasks if task.meta]
    assert {task.meta["operator"] for task in new} == set(OPERATORS)
    assert len(new) > 390 and all(map(matches, new))
    save_tasks(new, tmp_path / "new.jsonl")
    assert load_tasks(tmp_path / "new.jsonl") == new

    env = rollhouse.make(
        "LangRearrange-v0", len(new), "cpu", tasks=tmp_path / "new.jsonl", rgb=False, fatal_invalid=True
    )
    env.autoreset = False
    env.reset(seed=0, task=torch.arange(len(new)))
    plans = [[ACTIONS.index(name) for name in task.meta["demonstration"]] for task in new]
    for step in range(max(map(len, plans))):
        active = torch.tensor([step < len(plan) for plan in plans])
        done = env.step(torch.tensor([plan[min(step, len(plan) - 1)] for plan in plans]), active).success
        assert done[active].tolist() == [step == len(plan) - 1 for plan in plans if step < len(plan)]


def test_nothing_is_taken_from_the_evaluation(evolved):
    splits = [task for stage in ("validation", "test") for task in load_tasks(stage)]
    held_out = [task for task in splits if task.split not in ("new_scenes", "novel_objects")]
    assert {skeleton(t.instruction) for t in evolved.tasks if t.meta}.isdisjoint(
        skeleton(t.instruction) for t in held_out
    )
    said = " ".join(task.instruction.lower() for task in held_out)
    assert [text for own in grammar()["descriptions"].values() for text in own if " " in text and text in said] == []
    parents = {task.id: task for task in evolved.tasks}
    for task in evolved.tasks:
        if task.meta:
            added = {e.thing for e in subgoals_of(task)} - {e.thing for e in subgoals_of(parents[task.meta["parent"]])}
            assert added.isdisjoint(HELD_OUT_CATEGORIES)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 499), st.booleans(), st.integers())
def test_the_checker_reads_back_one_of_the_wordings_that_evolving_draws(evolved, index, listed, seed):
    task = evolved.tasks[index % len(evolved.tasks)]
    draws = Random(seed)
    assert any(reworded(task, verbalise(subgoals_of(task), listed, draws)) for _ in range(_WORDINGS))


def test_the_planner_names_what_is_wrong_with_a_task():
    crowd = tuple(("cup", "sink") for _ in range(9))
    tasks = [APPLE, replace(APPLE, goal=on("apple", "sofa")), replace(APPLE, objects=crowd, goal=on("cup", "sofa", 9))]
    assert demonstrations(tasks) == [
        ["navigate sofa", "pick apple", "navigate black_table", "place black_table"],
        "already_satisfied",
        "no_plan",
    ]


def test_a_goal_that_is_no_list_of_subgoals_is_only_broadened():
    either = replace(APPLE, goal={"any": [on("apple", "sink"), on("cup", "sofa")]})
    assert [task.meta["operator"] for task in evolve_tasks([either], 1).tasks if task.meta] == ["breadth"]
    assert evolve_tasks([either], 1, operators=["deepen"]).tasks == [either]


def test_rewording_keeps_the_tasks_whose_words_fail():
    tasks = [replace(APPLE, meta="mine"), replace(APPLE, id="b")]
    found = reword_tasks(tasks, lambda _: ["An apple for the black table!", "Go away."])
    assert found.tasks == [replace(tasks[0], instruction="An apple for the black table!"), tasks[1]]
    with pytest.raises(InputError, match="must return as many"):
        reword_tasks(tasks, lambda texts: texts[:1])


def test_the_command_is_repeatable_keeps_ids_apart_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_tasks([APPLE], "in.jsonl")
    for source, out in (("in", "a"), ("in", "b"), ("a", "c")):
        assert main(["tasks", "evolve", f"{source}.jsonl", "--out", f"{out}.jsonl", "--rounds", "2"]) == 0
    assert (tmp_path / "a.jsonl").read_text() == (tmp_path / "b.jsonl").read_text()
    assert len(load_tasks("c.jsonl")) == 9
    assert main(["tasks", "evolve", "in.jsonl", "--out", "in.jsonl"]) == 2
    assert main(["tasks", "evolve", "in.jsonl", "--out", "d.jsonl", "--operators", "depth"]) == 2
    assert "exists already" in (errors := capsys.readouterr().err) and "unknown operator 'depth'" in errors
    assert load_tasks("in.jsonl") == [APPLE]


def test_a_server_can_be_the_rewriter(tmp_path):
    from chat_server import completion, serving

    save_tasks([APPLE], tmp_path / "in.jsonl")
    with serving(lambda *_: completion("Reworded: Get that apple over to the black table.")) as server:
        options = json.dumps({"url": server.url, "cache": False})
        flags = ["--out", str(tmp_path / "out.jsonl"), "--operators", "paraphrase", "--rounds", "1"]
        assert (
            main(["tasks", "evolve", str(tmp_path / "in.jsonl"), *flags, "--model", "m", "--model-kwargs", options])
            == 0
        )
    assert "Get that apple over to the black table." in {
        task.instruction for task in load_tasks(tmp_path / "out.jsonl")
    }
