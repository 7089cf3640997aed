"""The agents that keep a cost limit, and the RSSM alone, replayed as CUDA would run them."""

import pytest
from quick_runs import DREAMER
from rehearsal import assert_rehearsal_equal

import rollhouse
from rollhouse.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*above its limit")
TOLL = "known_envs:Toll"
# Learning starts in the third of 12 updates, the replay wraps in the sixth, and the step sizes fall until the tenth.
RUN = {"num_envs": 2, "rollout_steps": 3, "steps": 72, "anneal_steps": 60, "optimizer": "soap", "ema": True}
RUN |= {"ema_burn_in": 3}
MODEL = RUN | DREAMER | {"warmup_steps": 18, "replay_size": 32, "updates": 2, "minibatch_size": 2, "open_loop_steps": 2}
PLANNER = MODEL | {"plan_iterations": 2, "latent_classes": 2}
CONTINUOUS = {"env_kwargs": {"continuous": True}}
CAMERA = {"env_kwargs": {"observation": "both", "resolution": 16, "max_episode_steps": 4}, "wrap": ()}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (TOLL, PLANNER | CONTINUOUS | {"form": "osrp-lag"}),
        slow(TOLL, MODEL),
        slow(TOLL, PLANNER | {"form": "osrp"}),
        slow(TOLL, PLANNER | {"form": "osrp-lag"}),
        slow("rollhouse/SafePointGoal1-v0", MODEL | CAMERA),
        slow("rollhouse/SafeCarPush1-v0", MODEL | CAMERA | {"flat_images": True, "image_size": 8}),
    ],
)
def test_safedreamer(env, settings):
    replays = assert_rehearsal_equal("safedreamer", env, **settings)
    assert replays["SafeDreamer.gradient_step"] == 10 * 2 - 3 and "SafeDreamer.store" in replays


@pytest.mark.parametrize("settings", [CONTINUOUS, slow({"recurrent": True, "memory_size": 4})])
def test_ppo_lagrangian(settings):
    small = {"hidden_sizes": [8], "epochs": 2, "cost_limit": 2}
    assert "PPOLagrangian.learn" in assert_rehearsal_equal("ppo-lag", TOLL, **RUN | small | settings)


@pytest.mark.slow
def test_the_rssm_alone():
    acting = {"imagination_steps", "plan_steps", "candidates", "elites", "cost_limit"}
    settings = {name: value for name, value in MODEL.items() if name not in acting}
    assert "ModelLearner.fit_model" in assert_rehearsal_equal("rssm", TOLL, **settings)


def test_a_negative_cost_is_named_off_the_host_too(tmp_path):
    with pytest.raises(InputError, match="negative cost"):
        rollhouse.train("safedreamer", TOLL, out=tmp_path, env_kwargs={"price": -1}, rehearse=True, **MODEL)
