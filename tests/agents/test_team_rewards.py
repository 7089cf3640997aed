"""Rewards that conflict are refused, and their units change nothing."""

from dataclasses import replace

import pytest
import torch
from gymnasium import spaces
from known_envs import Constant
from learners import learn, learner
from tiny_mdps import TwoStates

import rollhouse
from rollhouse.agents.fedsarsa.agent import FedSARSA
from rollhouse.agents.hasac.agent import HASAC
from rollhouse.agents.mazero.agent import MAZero
from rollhouse.engine.env import Wrapper
from rollhouse.engine.team import Team
from rollhouse.errors import InputError
from rollhouse.nn.conflict import RewardConflict
from rollhouse.nn.reward_scale import ReturnScale, RewardScale

REPLAY = {"hidden_sizes": (16,), "warmup_steps": 0, "minibatch_size": 32, "updates": 2, "replay_size": 4096}
SEARCH = REPLAY | {"latent_size": 16, "attention_layers": 0, "simulations": 4, "samples": 4, "unroll_steps": 1}
SEARCH |= {"return_steps": 1, "reanalysis_share": 0}
SMALL = {"hasac": REPLAY, "mazero": SEARCH}
STEPS, ENVS, LENGTH = 400, 16, 10
TIME = torch.arange(STEPS).view(-1, 1, 1)
LAST = TIME % LENGTH == LENGTH - 1


def noise(agents=1):
    return torch.randn(STEPS, ENVS, agents)


def chance(probability, agents=1):
    return (torch.rand(STEPS, ENVS, agents) < probability).float()


def one_of(agents):
    return torch.eye(agents)[torch.randint(agents, (STEPS, ENVS))]


def stakes(*shares):
    return noise().sign() * torch.tensor(shares)


OPPOSED = {
    "zero-sum": lambda: stakes(1, -1),
    "unequal stakes, with offsets": lambda: stakes(1, -0.01) + noise(2) * torch.tensor([0.3, 0.003]) + 50,
    "two teams": lambda: stakes(1, 1, -1, -1) + noise(4) / 2,
    "two of three": lambda: stakes(1, -1, 0) + noise(3) * torch.tensor([0.1, 0.1, 10]),
    "one winner of six": lambda: one_of(6) * LAST + noise(6) / 20,
    "at the end, under a shared reward": lambda: stakes(1, -1) * LAST + noise() / 2,
    "rarely, under a shared reward": lambda: stakes(10, -10) * chance(0.01) + 2 * noise() - 20,
    "a prisoner's dilemma": lambda: torch.tensor([[3.0, 3], [0, 5], [5, 0], [1, 1]])[one_of(4).argmax(-1)],
}
COOPERATIVE = {
    "shared": lambda: noise().expand(-1, -1, 3),
    "local": lambda: noise(12),
    "local and rare": lambda: chance(0.02, 4),
    "local, drifting": lambda: noise(4).cumsum(0) / 100 + noise(4),
    "one earns, and one pays for its fuel": lambda: noise(2).abs() * torch.tensor([1, -1]),
    "constants": lambda: torch.tensor([0.1, -0.1]).expand(STEPS, ENVS, 2),
    "paid in turn": lambda: (torch.arange(2) == TIME % 2) * (1 + noise(2) / 4),
    "a bonus for the one who finishes": lambda: one_of(2) * LAST + noise().abs() - 0.8,
    "a task for either, which they master": lambda: one_of(2) * (chance(0.25) + (TIME > 200)).clamp(max=1),
}


def first_conflict(rewards, ended=LAST):
    """The steps of each env after which a conflict is found, or None."""
    conflict, ended = RewardConflict(ENVS, rewards.shape[-1]), ended[..., 0].expand(STEPS, ENVS)
    for start in range(0, STEPS, 8):
        conflict.update(rewards[start : start + 8], ended[start : start + 8])
        if conflict.conflicts().any():
            return start + 8
    return None


@pytest.mark.parametrize("unit", [1e-3, 1e3])
@pytest.mark.parametrize("case", OPPOSED | COOPERATIVE)
def test_conflicts_are_told_from_local_rewards(case, unit):
    torch.manual_seed(0)
    assert (first_conflict(unit * (OPPOSED | COOPERATIVE)[case]()) is not None) == (case in OPPOSED)


def test_a_constant_sum_is_found_before_any_episode_ends():
    torch.manual_seed(0)
    assert first_conflict(one_of(2), TIME < 0) == 8


class Duel(rollhouse.NativeEnv):
    """One step, in which the first agent takes what its action says from the second."""

    def __init__(self, num_envs=1, device="cpu", seed=0):
        super().__init__(num_envs, device, seed)
        self.team = Team(("red", "blue"), (spaces.Discrete(1),) * 2, (spaces.Discrete(2),) * 2)
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space

    def initial(self, key, task):
        return {"nothing": torch.zeros_like(key)}

    def transition(self, state, actions, key):
        taken = actions[:, 0].float()
        return state, rollhouse.Outcome(torch.stack([taken, -taken], 1), taken >= 0)

    def observe(self, state):
        return state["nothing"].unsqueeze(1).repeat(1, 2)


@pytest.mark.parametrize("rehearse", [False, True])
@pytest.mark.parametrize("agent", SMALL)
def test_opposed_rewards_are_refused_unless_they_are_pooled(agent, rehearse, tmp_path):
    settings = SMALL[agent] | {"num_envs": 8, "rollout_steps": 8, "steps": 128, "eval_episodes": 0, "progress": False}
    with pytest.raises(InputError, match=r"rewards conflict \(red and blue: .* -1.00\).*--pool-rewards"):
        rollhouse.train(agent, f"{__name__}:Duel", out=tmp_path / "refused", rehearse=rehearse, **settings)
    if not rehearse:
        pooled = rollhouse.train(agent, f"{__name__}:Duel", out=tmp_path / "pooled", pool_rewards=True, **settings)
        assert pooled.metrics()[-1]["step"] == 128


@pytest.mark.parametrize(
    "name",
    [
        "simple_adversary_v3",
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in ("simple_tag_v4", "simple_push_v3", "simple_crypto_v3", "simple_world_comm_v3")
        ),
    ],
)
def test_mpe2s_games_are_refused_before_any_learning(name, tmp_path):
    with pytest.raises(InputError, match="rewards conflict"):
        rollhouse.train(
            "hasac",
            f"pettingzoo:mpe2.{name}",
            out=tmp_path,
            steps=4864,
            env_kwargs={"workers": 0},
            eval_episodes=0,
            progress=False,
        )


@pytest.mark.parametrize("name", ["Spread", "Reference"])
def test_teams_with_local_rewards_train(name):
    env = rollhouse.make(f"rollhouse/{name}-v0", num_envs=128, device="cpu", local_ratio=1.0)
    agent, collector = learner(HASAC, env, **REPLAY | {"rollout_steps": 25})
    assert "loss/value" in learn(agent, collector, 4)


class Scaled(Wrapper):
    def __init__(self, env, unit):
        super().__init__(env)
        self.unit = unit

    def transform(self, step):
        return replace(step, reward=step.reward * self.unit)


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        (HASAC, lambda: rollhouse.make("rollhouse/Spread-v0", num_envs=4, device="cpu"), REPLAY),
        (HASAC, lambda: rollhouse.make("rollhouse/Pendulum-v1", num_envs=4, device="cpu"), REPLAY),
        (MAZero, lambda: rollhouse.make("rollhouse/Spread-v0", num_envs=4, device="cpu"), SEARCH),
        (FedSARSA, lambda: TwoStates(4, to_second=[0.1, 0.8], noise=1.0), {"env": "tiny_mdps:TwoStates"}),
    ],
)
def test_the_rewards_units_change_nothing(agent, env, settings):
    def weights(unit):  # a power of two rounds no differently
        trained, collector = learner(agent, Scaled(env(), unit), **settings)
        learn(trained, collector, 5)
        return torch.cat([own.detach().flatten() for own in trained.policy.parameters()]) / (
            unit if agent is FedSARSA else 1
        )

    assert weights(2.0**-10).equal(weights(2.0**10))


class Payout(Constant):
    """Eight steps, of which the last pays 100 for action 1 and 70 for action 0."""

    def transition(self, state, actions, key):
        last = state["count"] == 7
        return {"count": state["count"] + 1}, rollhouse.Outcome((70.0 + 30 * actions) * last, last)

    def observe(self, state):
        return (state["count"] == 7).float().unsqueeze(1)


def test_mazero_ranks_large_payouts():
    agent, collector = learner(
        MAZero, Payout(32), **SEARCH | {"updates": 16, "minibatch_size": 64, "learning_rate": 0.01}
    )
    learn(agent, collector, 8)
    latent = agent.policy.represent(agent.policy.stack(torch.ones(2, 1), {}))
    rewards = agent.policy.advance(latent, torch.tensor([[0], [1]])).reward / agent.rewards.scale
    assert rewards.tolist() == pytest.approx([70, 100], abs=6)


@pytest.mark.parametrize(("terminates", "value"), [(False, 100), (True, 1)])
def test_the_scale_of_returns_is_right_from_the_first_rollout(terminates, value):
    rewards = ReturnScale(128, 0.99, 20)
    rewards.update(-torch.ones(4, 128), torch.full((4, 128), terminates))
    assert rewards.scale.item() == pytest.approx(20 / value)


def test_a_checkpoint_without_a_scale_keeps_the_envs_units():
    rewards, resumed = RewardScale(0.0), RewardScale(0.0)
    rewards.load_state_dict({})
    resumed.load_state_dict(rewards.state_dict())
    resumed.update(torch.full((2, 2), 50.0), torch.zeros(2, 2, dtype=torch.bool))
    assert resumed.scale == 1
