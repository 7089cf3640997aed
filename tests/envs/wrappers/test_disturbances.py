import gymnasium as gym
import numpy as np
import pytest
import torch
from lamps import LAMP, Lamp, train_on_lamp
from toy_envs import Corridor

import rollhouse
from rollhouse.cli import main
from rollhouse.engine.spaces import ROOT
from rollhouse.envs.classic.cartpole import CartPole
from rollhouse.envs.teams.evacuation import Evacuation
from rollhouse.envs.wrappers import wrap, wrap_gymnasium
from rollhouse.envs.wrappers.filters import image_space
from rollhouse.errors import InputError
from rollhouse.methods.attacks.gradients import pgd_attack
from rollhouse.nn import corruptions
from rollhouse.training.evaluator import run_episodes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_on_lamp(tmp_path_factory.mktemp("lamp") / "run", recurrent=True, memory_size=8, sequence_steps=3)


def mean_return(env, policy):
    return np.mean([episode.total_reward for episode in run_episodes(env, policy.network, 24)])


def test_each_disturbance_has_the_strength_that_it_is_given():
    def change(spec):
        return wrap(Lamp(32, side=32), [spec]).reset(seed=0).obs.float() - Lamp(32, side=32).reset(seed=0).obs

    assert change("noise:0.1").std() == pytest.approx(25.5, rel=0.02)
    assert (change("occlusion:0.25") != 0).float().mean((1, 2, 3)).unique().tolist() == [0.25]
    assert change("fog:0.5").mean() == pytest.approx((204 - 126) / 2, rel=0.05)
    assert change("blur:1")[0, 0, :, 0].nonzero()[:, 0].tolist() == [14, 15, 16, 17]
    assert not any(change(f"{name}:0").any() for name in ("noise", "blur", "fog", "occlusion"))
    clean, bad = (wrap(Evacuation(32), specs).reset(seed=0).obs["links"] for specs in ([], ["bad-links:0.5"]))
    assert torch.equal((clean != bad).sum((1, 2)) / 2, (clean.sum((1, 2)) / 4).round()) and torch.equal(bad, bad.mT)


@pytest.mark.parametrize("sigma", [1, 1.5, 3])
def test_a_blur_keeps_the_brightness_and_has_no_subnormal_weights(sigma):
    weights = corruptions.blur_matrix(64, sigma, torch.device("cpu"))
    torch.testing.assert_close(weights.sum(1), torch.ones(64))
    assert weights[weights > 0].min() ** 2 >= torch.finfo().tiny


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("spec", ["resize:17,width=30", "noise", "noise:3", "blur", "fog:0.9", "occlusion", "mask"])
def test_bytes_suffer_what_floats_do_with_or_without_the_kernels(spec, channels, monkeypatch):
    bare, keys = Lamp(), torch.arange(5)
    bare.observation_space = image_space(21, 26, channels)
    env, generator = wrap(bare, [spec]), torch.Generator().manual_seed(0)
    frames = torch.randint(256, (5, 21, 52, channels), generator=generator, dtype=torch.uint8)[:, :, ::2]
    changed, exact = (env.changes({ROOT: own}, keys)[ROOT] for own in (frames, frames.float()))
    assert changed.dtype == torch.uint8 and (changed - exact).abs().max() < 0.501
    monkeypatch.setattr(corruptions, "on_host", lambda tensor: False)
    assert torch.equal(env.changes({ROOT: frames}, keys)[ROOT], changed)


def test_two_noises_draw_apart():
    twice = wrap(Lamp(32), ["noise:0.1", "noise:0.1"]).reset(seed=0).obs.float() - Lamp(32).reset(seed=0).obs
    assert twice.std() == pytest.approx(25.5 * 2**0.5, rel=0.03)


def test_fgsm_takes_a_sixteenth_from_each_of_four_weights_and_other_norms_keep_their_budgets():
    clean = torch.full((1, 4), 0.125)
    assert pgd_attack(lambda x, _: -x.sum(1), clean, (0, 1), 1 / 16).sum() == 0.25
    assert pgd_attack(lambda x, _: -x.sum(1), clean, (0.1, 1), 1 / 16, steps=5).sum() == pytest.approx(0.4)
    assert (pgd_attack(lambda x, _: x[:, 0] + x[:, 1], clean, (0, 1), 0.1, 5, "2") - clean).norm() == pytest.approx(0.1)
    ramp = torch.arange(16.0).expand(1, 1, 16, 16) / 16
    shift = pgd_attack(lambda x, _: x.sum((1, 2, 3)), ramp, (0, 1), 0.5, 5, "warp") - ramp
    torch.testing.assert_close(shift[..., :15], torch.full((1, 1, 16, 15), 0.5 / 16))


def test_an_attack_within_its_budget_undoes_a_policy_that_the_same_noise_does_not(run):
    policy = rollhouse.load(run)
    assert mean_return(wrap(Lamp(8), ["noise:16/255"]), policy) > 2.7
    assert mean_return(wrap(Lamp(8), ["fgsm:16/255"], policy), policy) < 0.3
    assert mean_return(wrap(Lamp(8, side=32), ["pgd:16/255,steps=3", "resize:16"], policy), policy) < 0.3
    change = wrap(Lamp(8), ["pgd:3/255,steps=4"], policy).reset().obs.float() - Lamp(8).reset().obs
    assert change.abs().max() == 3
    rollhouse.check(wrap(Lamp(3), ["fgsm"], policy))


def test_eval_and_train_aim_an_attack_at_their_own_policy(run, tmp_path, capsys):
    assert main(["eval", str(run), "--wrap", "fgsm:0.1", "--episodes", "4", "--json"]) == 0
    assert '"return_mean": 0.0' in capsys.readouterr().out
    assert main(["eval", "random", "--env", LAMP, "--wrap", "pgd"]) == 2
    assert "needs a trained policy" in capsys.readouterr().err
    attack = {"wrap": ["fgsm"], "init": run, "updates": 1}
    whole, broken = (
        train_on_lamp(tmp_path / "a", steps=128, **attack),
        train_on_lamp(tmp_path / "b", steps=64, **attack),
    )
    rollhouse.resume(broken, 128, progress=False)
    torch.testing.assert_close(*(rollhouse.load(own).network.state_dict() for own in (whole, broken)), rtol=0, atol=0)


def test_a_plain_gymnasium_env_with_continuous_actions_is_attacked(tmp_path):
    settings = {"steps": 16, "num_envs": 1, "rollout_steps": 16, "eval_episodes": 0, "progress": False}
    policy = rollhouse.load(rollhouse.train("ppo", "rollhouse/Pendulum-v1", out=tmp_path / "run", **settings).path)
    env = wrap_gymnasium(gym.make("Pendulum-v1"), ["pgd:0.05,steps=3"], policy)
    seen, clean = env.reset(seed=1)[0], gym.make("Pendulum-v1").reset(seed=1)[0]
    assert isinstance(env, gym.Env) and np.abs(seen - clean).max() == pytest.approx(0.05, abs=1e-5)
    assert env.step(policy.act(seen))[0] in env.observation_space


@pytest.mark.parametrize(
    ("make", "spec", "message"),
    [
        (CartPole, "fog", "needs a uint8 image"),
        (Corridor, "fog:2", "from 0 to 1, not 2"),
        (Corridor, "noise:nan", "from 0 to"),
        (Corridor, "noise:loud", "must be a number, not 'loud'"),
        (Corridor, "blur:key=cell", "'cell' is not one"),
        (Corridor, "resize", "missing a required argument: 'height'"),
        (Corridor, "pgd:step=3", "did you mean 'steps'"),
        (Corridor, "pgd:norm=1", "one of inf, 2, warp"),
        (Corridor, "bad-links", "needs a team"),
        (Corridor, "fgsm", "needs the policy to aim at"),
        (Corridor, "atop:nowhere", "nowhere"),
    ],
)
def test_bad_terms_are_named(make, spec, message):
    with pytest.raises(InputError, match=message):
        wrap(make(), [spec]).reset()
