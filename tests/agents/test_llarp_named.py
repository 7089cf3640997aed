import string

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from known_envs import Signal
from learners import assert_learning_sees_what_acting_saw, learn, learner, record_acting
from tiny_models import tiny_model
from toy_envs import Relay

import rollhouse
from rollhouse.agents.bc.agent import BC
from rollhouse.agents.llarp.named.names import ActionNames
from rollhouse.agents.ppo.agent import PPO
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import InputError
from rollhouse.llm_bridges.prompt_states import PromptStates
from rollhouse.training.evaluator import run_episodes, summarise

SYMBOLIC = {"rgb": False, "symbolic": True, "split": "validation/new_scenes"}
NOISE = {"stray_words": 0.8, "hidden_names": 0.5, "word_dropout": 0.3, "memory_dropout": 0.3}
PROMPTS = ["a: {} so", "a: {} such"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("rollhouse.llm_bridges.prompt_states.cache_folder", lambda: tmp_path)
    return tmp_path / "states"


def settings(kind="llama", **changes):
    return {"policy": "named", "language_model": tiny_model(kind), "hidden_sizes": (8,), "prompts": PROMPTS, **changes}


def test_names_become_a_table_of_arguments_and_verbs():
    names = ActionNames.parse(["go red_door", "open red_door", "take key", "wait", "wait", "+"])
    assert names.arguments == ["red door", "key", "wait", "5"]
    assert names.kinds.tolist() == [0, 2, 3, 3] and names.cells.tolist() == [0, 1, 7, 13, 14, 18]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_sharing_prefixes_gives_each_text_the_states_of_its_own_pass(kind):
    reader, texts = PromptStates(tiny_model(kind), PROMPTS, torch.float32, cache=False), ["go up", "go under", ""]
    for text, found in zip(texts, reader.read(texts), strict=True):
        for index, prompt in enumerate(PROMPTS):
            ids = torch.tensor([reader.tokenizer(prompt.format(text)).input_ids])
            output = reader.model.base_model(ids, output_hidden_states=True)
            torch.testing.assert_close(found["ends"][index], output.last_hidden_state[0, -1].bfloat16())
        torch.testing.assert_close(found["tokens"], output.hidden_states[2][0, 3 : 3 + len(text)].bfloat16())


def test_runs_share_a_cache_that_holds_no_text_and_survives_damage(cache):
    def read(prompts=PROMPTS):
        reader, passes = PromptStates(tiny_model(), prompts, torch.float32), []
        reader.model.base_model.register_forward_hook(lambda *_: passes.append(1))
        return reader.read(["../my secret <s>"])[0], len(passes)

    (first, cold), (again, warm) = read(), read()
    (file,) = cache.iterdir()
    assert cold and not warm and b"secret" not in file.read_bytes() and cache.stat().st_mode & 0o077 == 0
    assert len(first["tokens"]) == len("../my secret <s>")
    file.write_bytes(b"damaged")
    torch.testing.assert_close([again, read()[0]], [first, first])
    assert read(["b: {} so"])[1]


@pytest.mark.parametrize(("reading", "kind"), [("causal", "llama"), ("encoder", "bert"), ("scratch", "llama")])
def test_learning_sees_what_acting_saw_under_noise_and_across_rollouts(reading, kind):
    env = rollhouse.make("LangRearrange-v0", 3, "cpu", max_episode_steps=5, **SYMBOLIC)
    agent, collector = learner(PPO, env, epochs=1, learning_rate=1e-2, **settings(kind, reading=reading, **NOISE))
    agent.policy.controller.score.weight.data *= 100
    record_acting(agent)
    for update in range(2):
        assert_learning_sees_what_acting_saw(agent, rollout := collector.collect(), 1e-4)
        agent.update(rollout, update)
    assert rollout["input.forgets"].any() and (rollout["elapsed"][0] > 0).all()


def test_evaluation_has_no_noise():
    env = rollhouse.make("LangRearrange-v0", 4, "cpu", **SYMBOLIC)
    policy = learner(PPO, env, **settings(**NOISE))[0].policy.eval()
    step, memory = env.reset(seed=0), policy.initial_memory(4, env.device)
    first, second = (policy.act(step, memory, torch.arange(4) + shift, True).memory for shift in (0, 9))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_without_names_or_text_a_plain_head_learns_to_remember():
    env = Signal(32, sign="binary", delay=1)
    agent, collector = learner(BC, env, updates=10, learning_rate=1e-2, sequence_steps=4, **settings())
    learn(agent, collector, 5)
    assert summarise(run_episodes(env, agent.policy.eval(), 40))["success_rate"] == 1


class Shop(gym.Env):
    """One order, one step. `goods` says which can be ordered."""

    action_names = ("get apple", "get sock", "get milk", "get drum")
    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict(order=spaces.Text(32, charset=string.printable), till=spaces.Box(0, 1, (1,)))

    def __init__(self, goods=(0, 1, 2)):
        self.goods = goods

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = int(self.np_random.choice(self.goods))
        self.obs = {"order": f"one {self.action_names[self.wanted][4:]}, please", "till": np.ones(1, np.float32)}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.wanted), True, False, {}

    def expert_action(self):
        return self.wanted


def test_an_outside_envs_names_reach_an_action_that_training_never_took(tmp_path):
    small = {"steps": 256, "num_envs": 8, "rollout_steps": 8, "sequence_steps": 1, "minibatch_size": 16, "updates": 8}
    network = {"policy": "named", "reading": "scratch", "hidden_sizes": (8,), "learning_rate": 1e-2}
    run = rollhouse.train("bc", Shop, out=tmp_path / "run", progress=False, eval_episodes=0, **small, **network)
    assert rollhouse.load(run).act(Shop([3]).reset()[0]) == 3


def test_a_stored_spec_keeps_the_action_names():
    spec = EnvSpec(spaces.Discrete(2), spaces.Discrete(2), action_names=("go left", "go right"))
    assert EnvSpec.from_json(spec.to_json()).action_names == spec.action_names


def test_few_instructions_come_round_in_new_scenes():
    env = rollhouse.make("LangRearrange-v0", 1, "cpu", rgb=False, instructions=7)
    whole = rollhouse.make("LangRearrange-v0", 1, "cpu", rgb=False)
    first, again = env.task_record(3), env.task_record(10)
    assert first == whole.task_record(3) and first["objects"] != again["objects"]
    assert (first["instruction"], first["goal"]) == (again["instruction"], again["goal"])
    with pytest.raises(InputError, match="instructions must be a whole number"):
        rollhouse.make("LangRearrange-v0", 1, "cpu", instructions=0)


def test_mistakes_are_named():
    for changes, message in [
        ({"prompts": ["no slot"]}, "needs one {}"),
        ({"hidden_sizes": (8, 4)}, "must be equal"),
        ({"language_model": tiny_model("bert")}, "lacks . of the weights"),
    ]:
        with pytest.raises(InputError, match=message):
            learner(PPO, Signal(2), **settings(**changes))
    with pytest.raises(InputError, match="for one agent"):
        learner(PPO, Relay(2), **settings())
    with pytest.raises(InputError, match="tokens with its prompt"):
        PromptStates(tiny_model("gpt2"), PROMPTS, torch.float32).read(["a" * 2000])


@pytest.mark.slow
def test_the_shipped_policy_finds_what_is_only_implied():
    env = rollhouse.make("LangRearrange-v0", 14, "cpu", split="validation/context")
    episodes = run_episodes(env, rollhouse.load("pretrained:rearrange-llarp").network, 28, tasks=range(28))
    assert summarise(episodes)["first_try_rate"] > 0.5
