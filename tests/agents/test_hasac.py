import math
from functools import wraps

import pytest
import torch
from gymnasium import spaces
from known_envs import Constant, Signal
from learners import learn, learner
from toy_envs import Corridor, Relay

import rollhouse
from rollhouse.agents.hasac import cpu
from rollhouse.agents.hasac.agent import HASAC, HASACConfig, soft_target
from rollhouse.agents.hasac.networks import Critics, SquashedGaussian, squashed_log_prob
from rollhouse.engine import random
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import InputError
from rollhouse.training.evaluator import run_episodes, summarise

PAYOFF = [[5.0, -20, -20], [-20, 10, -20], [-20, -20, 20]]
START = [0.6, 0.2, 0.2]
QUICK = {"hidden_sizes": (16,), "warmup_steps": 0, "minibatch_size": 64, "updates": 8, "learning_rate": 0.01}
QUICK |= {"actor_learning_rate": 0.01, "temperature": 0.05}
STILL = {"learning_rate": 0, "actor_learning_rate": 0, "updates": 2}
GAME = "rollhouse/MatrixGame-v0"


def exact_rounds(payoff, start, temperature, rounds, drift=0.0):
    """The sheet's closed form of a round in which agent 0 goes first: the oracle for the networks."""
    table, first = torch.tensor(payoff).double(), torch.tensor(start).double()
    second = first
    for _ in range(rounds):
        first = ((drift * first.log() + table @ second) / (temperature + drift)).softmax(0)
        second = ((drift * second.log() + first @ table) / (temperature + drift)).softmax(0)
    return torch.stack([first, second]).float()


class Table(torch.nn.Module):
    """Critics that know the payoffs."""

    def __init__(self, payoff):
        super().__init__()
        self.payoff = torch.tensor(payoff).float()

    def encode(self, inputs):
        return inputs["numbers"].flatten(1)

    def forward(self, features, actions):
        value = (actions[0] @ self.payoff * actions[1]).sum(-1)
        return value, value


def improved(temperature, rounds=1, payoff=PAYOFF, start=START, rows=2048, actor_steps=60, **settings):
    """The policies after HASAC's own turns, under exact critics."""
    env = rollhouse.make(GAME, num_envs=rows, device="cpu", payoff=payoff)
    settings |= {"temperature": temperature, "tune_temperature": False, "reward_scale": 1}
    agent, collector = learner(HASAC, env, hidden_sizes=(), actor_steps=actor_steps, rollout_steps=1, **settings)
    agent.store(collector.collect().fields)
    agent.critics, biases = Table(payoff), [actor.network[0].bias.detach() for actor in agent.policy.members]
    agent._fit_critics = lambda *_: {}
    for bias in biases:
        bias.copy_(torch.tensor(start).log())
    batch = {name: values[0] for name, values in agent.replay.fields.items()}
    for index in range(rounds):
        for old in agent.old_actors:
            old.hard_update()
        agent.learn(batch | {"actor_keys": random.bits(torch.tensor(index), rows)}, 0, 0.1, order=(0, 1))
    return torch.stack(biases).softmax(-1)


@pytest.mark.parametrize(
    ("temperature", "first", "limit"),
    [
        (1, (0.9990, 0.0001, 0.0009), (1, 0, 0)),
        (5, (0.7083, 0.1171, 0.1747), (0.9849, 0.0075, 0.0076)),
        (10, (0.5254, 0.2136, 0.2609), (0.0221, 0.0224, 0.9555)),
        (15, (0.4596, 0.2522, 0.2882), (0.1278, 0.1354, 0.7368)),
        (20, (0.4269, 0.2722, 0.3009), (0.2514, 0.2790, 0.4697)),
    ],
)
def test_the_actors_reach_the_quantal_response_equilibrium(temperature, first, limit):
    assert exact_rounds(PAYOFF, START, temperature, 1)[0].tolist() == pytest.approx(first, abs=1e-4)
    assert exact_rounds(PAYOFF, START, temperature, 200)[1].tolist() == pytest.approx(limit, abs=1e-4)
    if temperature in (5, 10):  # on either side of the switch
        reached = improved(temperature, rounds=100, actor_steps=1, rows=512)
        assert reached.flatten().tolist() == pytest.approx(limit * 2, abs=0.05)


def test_the_second_actor_answers_the_firsts_new_policy():
    first, second = improved(10, rows=16_384).tolist()
    assert first == pytest.approx([0.5254, 0.2136, 0.2609], abs=0.025)
    assert second == pytest.approx([0.4398, 0.2244, 0.3358], abs=0.025)  # at once, it would equal the first


def test_taking_turns_settles_a_game_where_moving_at_once_cycles():
    payoff = [[0, 2], [2, -1]]
    first, second = improved(0.2, 2, payoff, [0.9, 0.1], rows=256)
    assert first @ torch.tensor(payoff).float() @ second > 1.95


def test_the_kl_drift_has_its_closed_form():
    expected = exact_rounds(PAYOFF, START, 10, 1, drift=10)
    assert expected.flatten().tolist() == pytest.approx([0.5634, 0.2074, 0.2292, 0.5431, 0.2116, 0.2452], abs=1e-4)
    torch.testing.assert_close(improved(10, drift="kl", drift_weight=10), expected, atol=0.015, rtol=0)


@pytest.mark.parametrize("distance", ["kl", "torch.distributions:kl_divergence"])
def test_an_actor_stays_in_its_neighbourhood(distance):
    moved = improved(1, rows=64, actor_steps=20, neighbourhood=distance, neighbourhood_radius=0.01)
    divergences = (moved * (moved / torch.tensor(START)).log()).sum(-1)
    assert ((divergences > 0.005) & (divergences <= 0.01)).all()


@pytest.mark.parametrize(
    ("env_id", "kwargs", "settings"),
    [
        ("Pendulum-v1", {}, {"return_steps": 3}),
        ("SpeakerListener-v0", {"continuous_actions": True}, {"drift": "kl", "actor_steps": 2}),
        ("SpeakerListener-v0", {"continuous_actions": True}, {}),
        ("Skirmish-v0", {}, {}),
        ("SpeakerListener-v0", {}, {"drift": "kl"}),
        ("Spread-v0", {}, {"discrete_gradient": "gumbel"}),
    ],
)
def test_the_cpu_passes_give_autograds_gradients(env_id, kwargs, settings, monkeypatch):
    def run():
        env = rollhouse.make(f"rollhouse/{env_id}", num_envs=8, device="cpu", **kwargs)
        slow = {"learning_rate": 1e-4, "actor_learning_rate": 1e-4, "updates": 3, "hidden_sizes": (16, 9)}
        agent, collector = learner(HASAC, env, replay_size=512, **QUICK | slow | settings)
        for network in (agent.critics, *agent.policy.members):  # or the last layers' small start would hide mistakes
            network.flat_weights.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
        agent.targets.hard_update()
        metrics = learn(agent, collector, 1)
        gradients = [optimizer.gradient for optimizer in (agent.critic_optimizer, *agent.actor_optimizers.members)]
        return agent.kernels.usable, (metrics, gradients)

    used, on_the_host = run()
    monkeypatch.setattr(cpu, "supports", lambda _: False)
    still_used, by_autograd = run()
    assert used and not still_used
    torch.testing.assert_close(on_the_host, by_autograd, rtol=1e-3, atol=1e-4)


def negated_actor_loss(agent):
    def actor_loss(*args):
        loss, entropy = HASAC.actor_loss(agent, *args)
        return -loss, entropy

    agent.actor_loss = actor_loss


def negated_critics(agent):
    def forward(features, actions):
        return tuple(-values for values in Critics.forward(agent.critics, features, actions))

    agent.critics.forward = forward


OVERRIDES = {
    "actor_loss": (negated_actor_loss, "actor", -1),
    "critic_loss": (lambda a: setattr(a, "critic_loss", lambda *args: -HASAC.critic_loss(a, *args)), "critics", -1),
    "forward": (negated_critics, "critics", -1),
    "hook": (lambda a: a.policy.members[0].register_forward_hook(lambda *call: 0 * call[2]), "actor", 0),
}


@pytest.mark.parametrize("answer", ["discrete", "box"])
@pytest.mark.parametrize("case", OVERRIDES)
def test_an_override_takes_effect_on_the_cpu(case, answer):
    override, network, sign = OVERRIDES[case]

    def gradient(change):
        agent, collector = learner(HASAC, Signal(8, answer=answer), **QUICK | STILL)
        learn(agent, collector, 1)
        assert agent.kernels.usable
        change(agent)
        learn(agent, collector, 1)
        return (agent.critic_optimizer if network == "critics" else agent.actor_optimizers.members[0]).gradient

    plain = gradient(lambda _: None)
    assert gradient(override) @ plain / (plain @ plain) == pytest.approx(sign, abs=0.1)


def test_a_loss_that_is_edited_in_place_turns_the_kernels_off(monkeypatch):
    original = HASAC.critic_loss
    monkeypatch.setattr(HASAC, "critic_loss", wraps(original)(lambda *args: 0 * original(*args)))
    agent, collector = learner(HASAC, Signal(8), **QUICK)
    learn(agent, collector, 2)
    assert not agent.critic_optimizer.gradient.any()


def test_a_fixed_temperature_is_in_units_of_reward():
    settings = {"temperature": 30, "tune_temperature": False, "target_rate": 0.5, "hidden_sizes": (32,)}
    agent, collector = learner(
        HASAC, rollhouse.make(GAME, num_envs=16, device="cpu", payoff=[[0], [30]]), **QUICK | settings
    )
    assert learn(agent, collector, 15)["policy/temperature"].item() == pytest.approx(30)
    logits = agent.policy.members[0]({"numbers": torch.ones(1)})
    assert logits.softmax(-1)[1].item() == pytest.approx(1 / (1 + math.exp(-1)), abs=0.03)


def test_the_soft_target_and_the_squashed_density():
    one = torch.ones(())
    assert soft_target(one, 0.99 * one, 9 * one, -1.5 * one, 0.2 * one).item() == pytest.approx(10.207)
    half = torch.tensor([0.5])
    assert squashed_log_prob(half, half, torch.zeros(1)).item() == pytest.approx(-0.8037, abs=1e-4)


def test_the_density_is_finite_at_the_bounds():
    outputs = torch.tensor([[50.0, -30.0]], requires_grad=True)
    choice, log_prob = SquashedGaussian(spaces.Box(-1, 1, (1,))).sample(outputs, None, torch.tensor([0]))
    assert choice.item() == 1 and log_prob.isfinite() and torch.autograd.grad(log_prob, outputs)[0].isfinite().all()


@pytest.mark.parametrize(("terminates", "low", "high"), [(False, 9, 11), (True, 3, 4.5)])
def test_a_time_limit_is_not_learned_as_an_end(terminates, low, high):
    settings = {"gamma": 0.9, "return_steps": 3, "target_rate": 0.5, "temperature": 0, "tune_temperature": False}
    settings |= {"learning_rate": 0.05, "critic_warmup_steps": 10**6}
    agent, collector = learner(HASAC, Constant(4, terminates=terminates), **QUICK | settings)
    assert low < learn(agent, collector, 12)["policy/value"] < high  # 1 / (1 - 0.9) is 10


@pytest.mark.parametrize(
    ("sign", "answer", "gradient"),
    [
        ("vector", "discrete", "gumbel"),
        ("discrete", "multi_discrete", "exact"),
        ("image", "binary", "exact"),
        ("binary", "box", "exact"),
    ],
)
def test_alone_it_learns_on_every_kind_of_space(sign, answer, gradient):
    rates = {"learning_rate": 2e-3, "actor_learning_rate": 5e-4} if sign == "image" else {}
    if gradient == "gumbel":  # it follows the critics' slope between choices, which a narrow one gets wrong
        rates = {"hidden_sizes": (64,), "learning_rate": 3e-3, "actor_learning_rate": 2e-3}
    settings = QUICK | rates | {"discrete_gradient": gradient, "warmup_steps": 256, "critic_warmup_steps": 768}
    agent, collector = learner(HASAC, Signal(32, sign=sign, answer=answer), **settings)
    learn(agent, collector, 30 if answer == "box" else 12 if gradient == "gumbel" else 10)
    assert summarise(run_episodes(Signal(10, sign=sign, answer=answer), agent.policy, 50))["success_rate"] == 1


def test_each_agent_learns_in_its_own_space_and_keeps_to_its_mask():
    agent, collector = learner(HASAC, Relay(16), **QUICK | {"gamma": 0.5})
    learn(agent, collector, 12)
    actions = agent.policy.act(Relay(16).reset(), {}, torch.arange(16), greedy=True).action
    assert (actions[..., 0] > 0.5).all()  # each is paid by the first number of its action
    assert (actions[:, [0, 2], 1] == 0).all()
    stored = {name: values[: len(agent.replay)] for name, values in agent.replay.fields.items()}
    assert not stored["actions"][..., :3][~stored["mask"][:, :, 0]].any()
    assert not stored["actions"][..., :3][~stored["acting"][..., 0]].any()


@pytest.mark.parametrize("share", [0.2, 0.9])
def test_the_temperature_is_tuned_towards_the_target_entropy(share):
    settings = {"entropy_share": share, "temperature": 0.5, "temperature_learning_rate": 0.03}
    agent, collector = learner(HASAC, Signal(32, sign="binary"), **QUICK | settings)
    assert learn(agent, collector, 25)["policy/entropy"].item() == pytest.approx(share * math.log(3), abs=0.12)


def test_the_target_entropy_is_a_share_of_what_the_masks_allow():
    env = rollhouse.make("rollhouse/Skirmish-v0", num_envs=8, device="cpu")
    agent, collector = learner(HASAC, env, replay_size=512, **QUICK | STILL, entropy_share=0.98)
    assert learn(agent, collector, 1)["policy/entropy"] < 0.9 * math.log(8)  # uniform over the legal ones of 8 actions
    assert (agent.temperatures() < QUICK["temperature"]).all()


def test_it_trains_on_a_real_pettingzoo_env_with_unequal_spaces(tmp_path):
    settings = QUICK | {"steps": 256, "num_envs": 2, "rollout_steps": 32, "updates": 2, "eval_episodes": 1}
    env = "pettingzoo:mpe2.simple_speaker_listener_v4"
    run = rollhouse.train("hasac", env, out=tmp_path, env_kwargs={"workers": 0}, progress=False, **settings)
    assert run.metrics()[-1]["policy/value"] < run.metrics()[0]["policy/value"] < 0  # all rewards are negative
    assert [actor.head.input_size for actor in rollhouse.load(run).network.members] == [3, 5]


def test_what_it_cannot_do_is_refused_by_name():
    with pytest.raises(InputError, match="reads no text"):
        HASAC.check_spec(EnvSpec.of(Corridor()))
    with pytest.raises(InputError, match="needs bounds"):
        HASAC.check_spec(EnvSpec(spaces.Discrete(2), spaces.Box(-math.inf, math.inf, (1,))))
    with pytest.raises(InputError, match="can't be tuned"):
        HASACConfig(temperature=0)
    with pytest.raises(InputError, match="unknown drift 'k1'"):
        learner(HASAC, Signal(2), drift="k1")
    with pytest.raises(InputError, match="raise replay_size"):
        learner(HASAC, Signal(8), replay_size=8, return_steps=3)
