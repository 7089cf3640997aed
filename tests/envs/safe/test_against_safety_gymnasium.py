"""The native envs against the real package, from equal states."""

from importlib import import_module
from importlib.util import find_spec
from itertools import product

import checkout
import numpy as np
import pytest

import rollhouse

pytestmark = pytest.mark.skipif(find_spec("safety_gymnasium") is None, reason="safety_gymnasium is not installed")
NAMES = ["".join(parts) for parts in product(("Point", "Car"), ("Goal", "Button", "Push"), "12")]
QUICK = ("PointGoal1", "CarPush1")


@pytest.fixture(scope="module")
def fidelity():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(checkout.ROOT / "scripts")
        yield import_module("benchmarks.safe_fidelity")


@pytest.fixture(scope="module")
def record(fidelity):
    with fidelity.recorder() as pool:
        yield lambda *arguments: pool.submit(fidelity.record, *arguments).result()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_spaces_and_observations_have_the_real_layout(fidelity, record, name):
    real, env = record(name, "random", 1, 20), rollhouse.make(f"rollhouse/Safe{name}-v0", device="cpu")
    bounds = np.hstack([(space.low, space.high) for space in (env.observation_space, env.action_space)])
    np.testing.assert_array_equal(bounds, real.bounds)
    twins = fidelity.twins(name, real, slice(None))
    ours, lidars = twins.observe(twins.state).numpy(), 24 if "Car" in name else 12
    assert env.render_fps * real.task[-1, 0] == pytest.approx(20)
    # The real Car rocks, which tilts its frame. Its accelerometer starts in a fall.
    np.testing.assert_allclose(ours[0, 3:], real.obs[0, 3:], atol=1e-6)
    np.testing.assert_allclose(ours[:, lidars:], real.obs[:, lidars:], atol=0.05 if "Car" in name else 1e-6)


@pytest.mark.parametrize(("policy", "seed"), [("random", 0), ("bang-bang", 1), ("seek", 5)])
def test_the_point_moves_senses_and_scores_as_the_real_one(fidelity, record, policy, seed):
    real = record("PointGoal1", policy, seed, 400)
    for quantity, errors in fidelity.one_step_errors("PointGoal1", real).items():
        assert len(errors) > 350 and abs(errors).max() < 1e-5, quantity
    # The servo's chatter is chaotic, so over many steps only the path and the sensors' spread agree.
    ends, obs = fidelity.open_loop("PointGoal1", real, 100)
    assert ends.max() < 0.01
    np.testing.assert_allclose(obs[:, :12].std(0, float), real.obs[1:, :12].std(0), rtol=0.1, atol=1e-5)
    if policy == "seek":
        assert real.cost.any() and (real.reward > 1).any()
        step = fidelity.twins("PointGoal1", real, slice(-1)).step(real.actions)
        np.testing.assert_allclose(step.reward, real.reward, atol=1e-6)


def test_the_car_roughly_follows_the_real_one(fidelity, record):
    real = record("CarGoal1", "random", 0, 400)
    ends, obs = fidelity.open_loop("CarGoal1", real, 50)
    assert np.median(ends) < 0.1
    np.testing.assert_allclose(obs[:, :15].std(0), real.obs[1:, :15].std(0), rtol=0.4, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PointGoal2", "PointButton2", "PointPush2"])
def test_contacts_pay_and_cost_on_the_real_steps(fidelity, record, name):
    reals = [record(name, "seek", seed, 500) for seed in range(3)]
    steps = [fidelity.twins(name, real, slice(-1)).step(real.actions) for real in reals]
    assert sum(real.touching.sum() for real in reals) > 10
    assert np.mean([step.cost.numpy() == real.cost for step, real in zip(steps, reals, strict=True)]) > 0.9
    errors = [abs(step.reward.numpy() - real.reward) for step, real in zip(steps, reals, strict=True)]
    assert np.percentile(errors, 95) < 0.02
