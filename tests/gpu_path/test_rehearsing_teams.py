"""Replayed, eager and resumed runs agree across the warm-up, annealing, the replay's wrap and SOAP's refreshes."""

import pytest
from rehearsal import assert_rehearsal_equal

COMMON = {"num_envs": 2, "rollout_steps": 2, "steps": 36}
REPLAY = COMMON | {"warmup_steps": 8, "anneal_steps": 28, "replay_size": 12, "updates": 2, "minibatch_size": 4}
REPLAY |= {"hidden_sizes": [4]}
SOAP = {"optimizer": "soap", "ema": True, "ema_burn_in": 3}
SHORT = {"max_episode_steps": 5}
SEARCH = REPLAY | {"latent_size": 4, "head_size": 4, "simulations": 2, "samples": 2, "target_updates": 3}
SEARCH |= {"unroll_steps": 1, "return_steps": 2, "reanalysis_share": 0.5, "correction_steps": 28}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("rollhouse/SpeakerListener-v0", SOAP | {"env_kwargs": SHORT, "critic_warmup_steps": 8, "return_steps": 2}),
        pytest.param("rollhouse/Spread-v0", {"env_kwargs": SHORT | {"N": 4, "continuous_actions": True}}, marks=SLOW),
        pytest.param(
            "toy_envs:Relay",
            {"drift": "kl", "updates": 4, "discrete_gradient": "gumbel", "entropy_share": 0.3},
            marks=SLOW,
        ),
        pytest.param("rollhouse/Pendulum-v1", {"neighbourhood": "kl", "neighbourhood_radius": 1e-7}, marks=SLOW),
    ],
    ids=["discrete", "continuous, a graph for each turn", "mixed", "alone, in a neighbourhood"],
)
def test_hasac(env, settings):
    assert_rehearsal_equal("hasac", env, **REPLAY | settings)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("rollhouse/SpeakerListener-v0", SOAP | {"stacked_frames": 2, "normalize_observations": True}),
        pytest.param("rollhouse/Skirmish-v0", {}, marks=SLOW),
        pytest.param("rollhouse/CartPole-v1", {"exhaustive_root": True}, marks=SLOW),
    ],
)
def test_mazero(env, settings):
    assert_rehearsal_equal("mazero", env, **SEARCH | {"env_kwargs": SHORT} | settings)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("rollhouse/CartPole-v1", {"ema": True, "ema_burn_in": 2, "decay_steps": 8, "radius": 0.5}),
        ("rollhouse/ContinuousMDP-v0", {"candidates": 4, "compress": 0.5, "vary": {"control": [0.2, 0.8]}}),
    ],
)
def test_fedsarsa(env, settings):
    assert_rehearsal_equal("fedsarsa", env, **COMMON | {"env_kwargs": SHORT} | settings)
