from dataclasses import replace

import pytest
import torch
from learners import assert_learning_sees_what_acting_saw, learn, learner, record_acting
from rehearsal import assert_rehearsal_equal
from tiny_models import tiny_model
from toy_envs import Corridor

import rollhouse
from rollhouse.agents.bc.agent import BC
from rollhouse.agents.policies.goal import corpus
from rollhouse.agents.policies.goal.corpus import AMOUNTS, OBJECT_FLAGS, PLACE_FLAGS, RELATIONS, label
from rollhouse.agents.policies.goal.notes import Notes
from rollhouse.agents.policies.goal.reader import Reading
from rollhouse.agents.policies.goal.spelling import corrected, split_words
from rollhouse.agents.policies.goal.table import goal_table
from rollhouse.agents.ppo.agent import PPO
from rollhouse.envs.rearrange import load_tasks
from rollhouse.envs.rearrange.scene.apartments import neighbours
from rollhouse.envs.rearrange.world import ACTIONS, CATEGORIES, PLACES, RECEPTACLES
from rollhouse.errors import InputError


def small(**settings):
    sizes = {"hidden_sizes": (16,), "reader_size": 16, "reader_layers": 1, "corpus_size": 300, "corpus_batch": 16}
    return {"policy": "goal", "language_model": tiny_model("bert"), **sizes, **settings}


def symbolic(num_envs, split, **kwargs):
    return rollhouse.make("LangRearrange-v0", num_envs, "cpu", rgb=False, symbolic=True, split=split, **kwargs)


def flagged(masks, names, bit):
    return [name for name, mask in zip(names, masks.tolist(), strict=False) if mask >> bit & 1]


def test_words_are_split_alike_however_they_are_typed():
    assert (
        split_words("DON\u2019T put 2x cups")
        == split_words("don't put 2 x cups")
        == ["do", "not", "put", "2", "x", "cups"]
    )


def test_typos_are_corrected_and_real_words_kept():
    typed = "frdige chiar strawberrys knifes spoons sinl zebra cu"
    meant = "fridge chair strawberries knives spoons sink zebra cu"
    assert [corrected(word, ()) for word in typed.split()] == meant.split()
    assert corrected("fable", ()) == "table" and corrected("fable", {"fable"}) == "fable"


def test_labels_say_what_the_goal_asks_and_not_what_must_stay():
    tasks = load_tasks("validation/free_wording")
    for words, wanted, amount, ends in [
        ("pie takes 3 apples", "apple", 3, ["right_counter", "left_counter"]),
        ("HANDS OFF MY PEACH", "pear", 1, ["right_counter"]),
        ("cups in every corner", "cup", "all", ["sink"]),
        ("sponge in your hand", "sponge", "holding", []),
    ]:
        (task,) = (task for task in tasks if words in task.instruction)
        labels, index = label([task]), CATEGORIES.index(wanted)
        assert flagged(labels["objects"][0], CATEGORIES, OBJECT_FLAGS.index("wanted")) == [wanted]
        assert AMOUNTS[labels["amount"][0, index]] == amount
        assert labels["ends"][0, index] == sum(1 << PLACES.index(end) for end in ends)


def test_a_conditions_outcome_is_the_state_of_its_door():
    tasks = corpus.numbered_tasks(200, lambda number: corpus.WideWriter("test", number)).values()
    labels = label(tasks)
    doors = [flagged(places, PLACES, PLACE_FLAGS.index("asked_door")) for places in labels["places"]]
    found = [
        (door[0] in task.open, holds)
        for door, task, holds in zip(doors, tasks, labels["holds"].tolist(), strict=True)
        if door
    ]
    assert set(found) == {(False, 0), (True, 1)}


def certain(task):
    """The reading that a task's labels stand for."""
    labels, blank = label([task]), Reading.blank(1, "cpu")

    def logits(name):
        values, columns = labels[name].unsqueeze(-1), torch.arange(blank[name].shape[-1])
        is_mask = name in ("objects", "ends", "sources", "places")
        return 20.0 * (values >> columns & 1 if is_mask else values == columns) - 10

    return Reading(*map(logits, Reading._fields))


def cells_of(table, category, feature):
    """The places where a category is 0, takeable; 1, to be sought; or 2, to be put."""
    rows = table["cells"][table["candidates"] == CATEGORIES.index(category)]
    return [PLACES[place] for _, place in rows[..., feature].nonzero().tolist()]


def test_every_kind_of_landmark_leads_to_its_place():
    seen = set()
    for task in corpus.numbered_tasks(500, lambda number: corpus.WideWriter("test", number)).values():
        if not task.meta["clues"] or task.family not in ("move", "by_side", "by_sorted", "twin_by_side"):
            continue
        notes = Notes.blank(1, "cpu")
        notes.first_open[0] = torch.tensor([name in task.open for name in PLACES[:-1]])
        for category, at in task.objects:
            notes.first_lying[0, CATEGORIES.index(category), PLACES.index(at)] += 1
        for name, two in neighbours(task.apartment or 0).items():
            notes.sides[0, :, PLACES.index(name)] = torch.tensor([[one == at for at in RECEPTACLES] for one in two])
        table = goal_table(certain(task), notes)
        for clue in task.meta["clues"]:
            if clue.source_of:
                assert (cells_of(table, clue.source_of, 1) == clue.names) == (clue.relation != "away"), task
            else:
                assert any({*cells_of(table, name, 2)} & {*clue.names} for name in CATEGORIES), task
            seen.add(clue.relation)
    assert seen >= set(RELATIONS[1:-2])


def test_a_lookalike_counts_only_once_the_search_is_over_and_until_a_pick_fails():
    task = replace(load_tasks("validation/context")[0], goal={"on": {"object": "pear", "at": "sofa", "count": 1}})
    env, pear = symbolic(1, "validation/context"), CATEGORIES.index("pear")
    policy, reading, notes = learner(BC, env, **small())[0].policy, certain(task), Notes.blank(1, "cpu")
    view = torch.zeros(1, 109)
    view[0, [pear, len(CATEGORIES)]] = torch.tensor([0.1, 1])  # a little like a pear, and an empty hand

    def takeable_after(action):
        nonlocal notes
        notes = notes.after(torch.eye(70)[None, ACTIONS.index(action)], view, policy.place_of_spot, policy.has_door)
        return cells_of(goal_table(reading, notes), "pear", 0)

    assert takeable_after("navigate sink") == []
    notes.searched.fill_(1)
    assert takeable_after("navigate sink") == ["sink"]
    assert takeable_after("pick pear") == []


@pytest.mark.slow
def test_replayed_eager_and_resumed_runs_agree():
    rules = {"split": "validation/context", "rgb": False, "symbolic": True, "max_episode_steps": 5}
    sizes = {"num_envs": 3, "rollout_steps": 4, "steps": 96, "updates": 1, "minibatch_size": 4, "replay_size": 48}
    settings = small(env_kwargs=rules, vision="", expert="search", optimizer="soap", corpus_batch=4, **sizes)
    assert any(name.endswith(".learn") for name in assert_rehearsal_equal("bc", "LangRearrange-v0", **settings))


def test_a_reading_does_not_depend_on_its_batch():
    policy = learner(BC, symbolic(1, "validation/context"), **small())[0].policy
    texts = ["Open the fridge.", "", "Swap the cup in the sink with the book on the sofa. 🙂"]
    together = policy.read(texts)
    for row, text in enumerate(texts):
        alone = {name: field[0] for name, field in policy.read([text]).items()}
        torch.testing.assert_close(alone, {name: field[row] for name, field in together.items()}, atol=1e-3, rtol=1e-3)


def test_its_notes_follow_what_it_saw_and_did():
    env = symbolic(1, "validation/novel_objects", require_stop=True)
    agent, _ = learner(BC, env, expert_share=1.0, **small())
    env.autoreset, step, memory, done = False, env.reset(seed=0), agent.policy.initial_memory(1, env.device), []
    while not step.done:
        decision = agent.act(step, memory, torch.tensor([len(done)]))
        done.append((*ACTIONS, "stop")[decision.action].split()[-1])
        memory, step = decision.memory, env.step(decision.action)
    row, source, end = CATEGORIES.index(done[1]), PLACES.index(done[0]), PLACES.index(done[3])
    assert memory["notes.added"][0, row, [source, end]].tolist() == [-1, 1] and memory["notes.added"].abs().sum() == 2
    assert memory["notes.first_lying"][0, row].nonzero().tolist() == [[source]]
    assert memory["notes.lying"][0, row].nonzero().tolist() == [[end]]


def test_cloning_also_teaches_the_reader():
    settings = small(updates=15, minibatch_size=8, learning_rate=1e-2)
    agent, collector = learner(BC, symbolic(4, "validation/context"), **settings)
    first, last = (agent.update(collector.collect(), steps) for steps in (0, 1))
    assert last["loss/reading"] < 0.9 * first["loss/reading"] and last["loss/imitation"] < first["loss/imitation"]


def test_ppo_learns_from_what_acted():
    agent, collector = learner(PPO, symbolic(4, "validation/context", max_episode_steps=5), **small())
    record_acting(agent)
    learn(agent, collector, 1)
    assert_learning_sees_what_acting_saw(agent, collector.collect(), 1e-3)


@pytest.mark.parametrize("learned", [False, True])
def test_only_a_policy_that_learned_to_stop_acts_both_with_and_without(learned):
    envs = [symbolic(1, "validation/context", require_stop=stop) for stop in (learned, not learned)]
    policy = learner(BC, envs[0], **small())[0].policy
    assert policy.adopt_actions(envs[1].action_space) == learned
    assert policy.head.input_size == len(ACTIONS)


def test_other_envs_and_odd_widths_are_refused():
    with pytest.raises(InputError, match="goal policy is for LangRearrange"):
        learner(BC, Corridor(2), **small())
    with pytest.raises(InputError, match="multiple of 4"):
        learner(BC, Corridor(2), **small(reader_size=18))
