import gymnasium as gym
import mishaps
import numpy as np
import pytest
import torch
from mpe2 import simple_speaker_listener_v4
from quick_runs import CASES, latest, same_weights, settings_of, train

import rollhouse
from rollhouse.api.evaluation import build_env
from rollhouse.envs.export.gymnasium import make_single
from rollhouse.errors import InputError
from rollhouse.training.evaluator import run_episodes

SEEN = {"cell": 2, "order": "go left", "rgb": np.zeros((36, 36, 3), np.uint8)}


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return train("ppo", tmp_path_factory.mktemp("pendulum"))


@pytest.fixture(scope="module")
def corridor(tmp_path_factory):
    return train("ppo/recurrent", tmp_path_factory.mktemp("corridor"))


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_policy_scores_what_training_logged(case, tmp_path):
    run = train(case, tmp_path, eval_episodes=1)
    settings = run.settings
    policy = rollhouse.load(run)
    with build_env(
        settings["env"], settings["env_kwargs"] | settings["eval_env_kwargs"], settings["wrap"], 1, "cpu"
    ) as env:
        policy.check(env)
        (episode,) = run_episodes(env, policy.network, 1)
        step = env.reset(seed=episode.seed, task=None if episode.task is None else torch.tensor([episode.task]))
        total = 0.0
        while not step.done:
            step = env.step(policy.act(step))
            total += float(step.reward.mean())
    assert total == pytest.approx(run.metrics()[-1]["eval/return"]) == episode.total_reward
    assert same_weights(latest(run).policy, policy.network.state_dict())


def test_normalisers_reach_a_new_process_and_stay_frozen(tmp_path):
    far = {"env": "user_package:Doors", "env_kwargs": {"offset": 1000.0}, "num_envs": 16, "minibatch_size": 64}
    run = train("ppo", tmp_path / "run", **far, steps=2000, learning_rate=0.02, gamma=0.0, anneal_steps=0)
    assert (
        mishaps.run(
            mishaps.act, run, [np.eye(3) + 1000] + [np.zeros((3, 3))] * 50 + [np.eye(3) + 1000], tmp_path / "a.npy"
        )
        == 0
    )
    assert np.load(tmp_path / "a.npy")[[0, -1]].tolist() == [[0, 1, 2]] * 2


def test_memory_works_in_a_new_process_as_it_did_in_training(tmp_path):
    run = train("ppo", tmp_path / "run", recurrent=True)
    obs = np.array([1.0, 0.0, 0.5])
    assert mishaps.run(mishaps.act, run, [obs] * 3, tmp_path / "a.npy") == 0
    actions, policy = np.load(tmp_path / "a.npy"), rollhouse.load(run)
    assert len(np.unique(actions)) == 3

    np.testing.assert_allclose(policy.act([obs, obs]), actions[[0, 0]], atol=1e-6)
    policy.reset([False, True])
    np.testing.assert_allclose(policy.act([obs, obs]), actions[[1, 0]], atol=1e-6)
    with pytest.raises(InputError, match=r"playing 2 episode.* call reset"):
        policy.act(obs)
    with pytest.raises(InputError, match="the mask has shape"):
        policy.reset([True])
    policy.reset()
    np.testing.assert_array_equal(policy.act(obs), actions[0])


def test_one_observation_or_a_batch_of_any_float_width(pendulum):
    policy, envs = rollhouse.load(pendulum), gym.make_vec("Pendulum-v1", 3)
    policy.check(envs)
    obs, _ = envs.reset(seed=0)
    actions = policy.act(obs)
    assert actions in envs.action_space
    for form in (obs[1], obs[1].astype(np.float64), obs[1].tolist(), torch.tensor(obs[1])):
        assert policy.act(form) in envs.single_action_space
        np.testing.assert_allclose(policy.act(form), actions[1], atol=1e-6)


def test_sampling_follows_the_seed(pendulum):
    def draws(seed):
        policy = rollhouse.load(pendulum, seed=seed)
        return [float(action[0]) for _ in range(2) for action in policy.act(np.zeros((2, 3)), sample=True)]

    assert draws(1) == draws(1) != draws(2)
    assert len(set(draws(1))) > 2


def test_a_dict_is_matched_by_key(corridor):
    policy, env = rollhouse.load(corridor), make_single(batched="toy_envs:Corridor")
    policy.check(env)
    obs, _ = env.reset(seed=0)
    memories = []
    for form in (obs, dict(reversed(obs.items())), obs | {"order": "something else"}):
        policy.reset()
        assert policy.act(form) in env.action_space
        memories.append(policy._memory["state"])
    assert torch.equal(memories[0], memories[1])
    assert not torch.equal(memories[0], memories[2])


def test_masks_bind(corridor):
    policy = rollhouse.load(corridor)
    for only, mask in enumerate(np.eye(3, dtype=np.int8)):
        assert policy.act(SEEN, mask) == policy.act(SEEN | {"action_mask": mask}, sample=True) == only
    policy.reset()
    batch = {key: [value] * 3 for key, value in SEEN.items()}
    assert policy.act(batch, np.eye(3)[::-1]).tolist() == [2, 1, 0]
    with pytest.raises(rollhouse.RollhouseError, match="env 1 allows no action"):
        policy.act(batch, [[1, 1, 1], [0, 0, 0], [1, 1, 1]])
    with pytest.raises(InputError, match=r"action mask .* shape \(3, 4\), and should have \(3, 3\)"):
        policy.act(batch, np.ones((3, 4)))


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ([0, np.nan, 0], "NaN"),
        ([0, 1e300, 0], "infinity"),
        (np.zeros(4), r"shape \(4,\), and should have \(3,\)"),
        (np.zeros((2, 2, 3)), "shape"),
        (np.zeros((0, 3)), "empty"),
        ((np.zeros(3), {}), "doesn't fit"),
        (None, "doesn't fit"),
        ("text", "doesn't fit"),
    ],
)
def test_wrong_vectors_are_refused(obs, message, pendulum):
    with pytest.raises(InputError, match=message):
        rollhouse.load(pendulum).act(obs)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"cell": 2, "order": "go"}, "'rgb' is missing"),
        (SEEN | {"rgb": np.full((36, 36, 3), 0.5)}, "'rgb' holds values that are not uint8"),
        (SEEN | {"cell": 7}, r"'cell' is outside Discrete\(7\)"),
        (SEEN | {"order": 5}, "'order' should be text"),
        (rollhouse.make("rollhouse/CartPole-v1", device="cpu").reset(), "step doesn't fit .* 'cell' is missing"),
    ],
)
def test_wrong_dicts_are_refused(obs, message, corridor):
    with pytest.raises(InputError, match=message):
        rollhouse.load(corridor).act(obs)


def test_an_env_that_does_not_fit_is_told_how(pendulum):
    with pytest.raises(
        InputError, match=r"should be a Box of shape \(3,\), and is a Box of shape \(4,\).*Discrete\(2\)"
    ):
        rollhouse.load(pendulum).check(gym.make("CartPole-v1"))


def test_a_team_with_unequal_spaces_plays_pettingzoo(tmp_path):
    run = train("ppo", tmp_path, env="pettingzoo:mpe2.simple_speaker_listener_v4", env_kwargs={"workers": 0})
    policy, env = rollhouse.load(run), simple_speaker_listener_v4.parallel_env()
    policy.check(env)
    with build_env(run.settings["env"], {"workers": 0}, (), 1, "cpu") as batch:
        (expected,) = run_episodes(batch, policy.network, 1)
    (obs, _), total = env.reset(seed=expected.seed), 0.0
    while env.agents:
        actions = policy.act(dict(reversed(obs.items())))
        assert all(actions[name] in env.action_space(name) for name in env.agents)
        obs, rewards, *_ = env.step(actions)
        total += np.mean(list(rewards.values()))
    assert total == pytest.approx(expected.total_reward, rel=1e-5)

    assert policy.act(obs, {"speaker_0": [0, 0, 1], "listener_0": [0, 0, 0, 1, 0]}) == {"speaker_0": 2, "listener_0": 3}
    assert policy.act({"listener_0": obs["listener_0"]}, {"listener_0": [0, 0, 0, 0, 1]}) == {"listener_0": 4}
    assert policy.act(obs, {"speaker_0": [0, 1, 0]})["speaker_0"] == 1
    for wrong, message in [(np.full(3, np.nan), "speaker_0 .* NaN"), (np.zeros(11), "speaker_0 .* shape")]:
        with pytest.raises(InputError, match=message):
            policy.act(obs | {"speaker_0": wrong})
    with pytest.raises(InputError, match="dict of observations by agent: speaker_0, listener_0"):
        policy.act(np.zeros(3))
    with pytest.raises(InputError, match="the team should be speaker_0, listener_0, and is scout"):
        policy.check(rollhouse.make("toy_envs:Relay", device="cpu"))


def test_the_best_checkpoint_is_the_best_evaluated(tmp_path):
    run = train("ppo", tmp_path, eval_every=1, learning_rate=0.1)
    best = max(run.metrics(), key=lambda row: (row["eval/return"], row["step"]))
    assert run.checkpoints.latest_step("best") == best["step"]
    with build_env(settings_of("ppo")["env"], settings_of("ppo")["env_kwargs"], (), 2, "cpu") as env:
        episodes = run_episodes(env, rollhouse.load(run, checkpoint="best").network, 2)
    assert np.mean([episode.total_reward for episode in episodes]) == pytest.approx(best["eval/return"])
