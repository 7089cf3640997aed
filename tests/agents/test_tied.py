import pytest
import torch
from learners import assert_learning_sees_what_acting_saw, learn, learner, record_acting
from toy_envs import Corridor

import rollhouse
from rollhouse.agents.bc.agent import BC
from rollhouse.agents.policies.tied import noise
from rollhouse.agents.policies.tied.reader import InstructionReader
from rollhouse.agents.ppo.agent import PPO
from rollhouse.envs.rearrange.world import ACTIONS, CATEGORIES, PLACES
from rollhouse.errors import InputError
from rollhouse.llm_bridges.encoders import PretrainedTextEncoder
from rollhouse.training.evaluator import run_episodes, summarise

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TIED = {"policy": "tied", "language_model": MINILM, "hidden_sizes": (24, 24), "text_size": 16}
SEEDS = torch.arange(400)


def symbolic(num_envs, **kwargs):
    return rollhouse.make("LangRearrange-v0", num_envs, "cpu", rgb=False, symbolic=True, **kwargs)


@pytest.fixture(scope="module")
def reader():
    return InstructionReader(PretrainedTextEncoder(MINILM), 16)


def test_named_and_described_objects_are_the_candidates(reader):
    texts = ["Put the mug and a lemon on the sofa.", "Ich brauche: a Rubik's cube!", "Fetch something to drive a nail."]
    best = [
        [CATEGORIES[i] for i in row] for row in reader(texts, torch.zeros(3, dtype=torch.int64)).candidates.tolist()
    ]
    assert set(best[0][:2]) == {"mug", "lemon"} and best[1][0] == "rubiks_cube" and "hammer" in best[2][:3]


def test_a_reading_does_not_depend_on_its_batch(reader):
    texts, seeds = (
        ["Open the fridge.", "", "Swap the cup in the sink with the book on the sofa."],
        torch.tensor([5, 0, 7]),
    )
    together = reader(texts, seeds)
    for row in range(3):
        reader.language.clear_cache()
        alone = reader(texts[row : row + 1], seeds[row : row + 1])
        torch.testing.assert_close([part[0] for part in alone], [part[row] for part in together], atol=1e-3, rtol=1e-3)


def test_noise_affects_its_share_of_episodes_and_never_seed_zero(reader):
    texts = noise.add_stray_names(["go to the sofa"] * len(SEEDS), SEEDS)
    match = torch.rand(1, 5, len(CATEGORIES), generator=torch.Generator().manual_seed(0)).expand(len(SEEDS), -1, -1)
    places = match[..., : len(PLACES) - 1]
    affected = {
        noise.STRAYED + 1e-9: torch.tensor([text != "go to the sofa" for text in texts]),
        noise.BLURRED: (noise.blur_objects(match, reader.object_names, SEEDS) != match).any((1, 2)),
        noise.MISTAKEN: (noise.mistake_a_place(places, SEEDS) != places).any((1, 2)),
        noise.DROPPED - 1e-9: ~noise.kept_words(1, SEEDS).flatten(),
    }
    for share, rows in affected.items():
        assert not rows[0] and rows.float().mean().item() == pytest.approx(share, abs=0.07)


def test_its_notes_follow_what_it_saw_and_did():
    env = symbolic(1, split="novel_objects")
    agent, _ = learner(BC, env, expert_share=1.0, **TIED)
    env.autoreset, step, memory, done = False, env.reset(seed=0), agent.policy.initial_memory(1, env.device), []
    while not step.done:
        decision = agent.act(step, memory, torch.tensor([len(done)]))
        done.append(ACTIONS[decision.action].split()[1])
        memory, step = decision.memory, env.step(decision.action)
    source, category, _, destination = done
    seen, picked, placed = memory["notes"][0, CATEGORIES.index(category)].T
    assert picked.nonzero().tolist() == [[PLACES.index(source)]] and not seen.any()
    assert placed.nonzero().tolist() == [[PLACES.index(destination)]]


@pytest.mark.parametrize("options", [TIED, {"language_model": MINILM, "recurrent": True}])
def test_ppo_learns_from_what_acted_over_a_pretrained_text_encoder(options):
    agent, collector = learner(PPO, symbolic(4, split="validation", max_episode_steps=5, require_stop=True), **options)
    record_acting(agent)
    learn(agent, collector, 1)
    assert_learning_sees_what_acting_saw(agent, collector.collect(), 1e-3)
    assert not any("attention" in name for name in agent.policy.state_dict())


@pytest.mark.slow
def test_learns_to_move_objects_that_it_never_moved():
    settings = {"updates": 40, "minibatch_size": 32, "learning_rate": 5e-3, "expert_share": 1.0, "expert": "search"}
    agent, collector = learner(BC, symbolic(24, families=["move_with_search"]), anneal_steps=1400, **settings, **TIED)
    learn(agent, collector, 7)
    episodes = run_episodes(symbolic(20, split="validation/novel_objects"), agent.policy.eval(), 20)
    assert summarise(episodes)["success_rate"] >= 0.5


def test_other_envs_are_refused():
    with pytest.raises(InputError, match="is for LangRearrange"):
        learner(BC, Corridor(2), **TIED)
