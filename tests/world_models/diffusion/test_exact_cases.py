"""The samplers on Gaussian priors, whose noise predictors are known exactly."""

import math

import pytest
import torch
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.methods.dreamcraft3d.lifting import distillation_gradient, noise_predictor
from rollhouse.methods.dreamcraft3d.volume import ray_weights
from rollhouse.methods.fps.operators import Mask, operator_of
from rollhouse.methods.fps.restorer import filter_particles, measurement_path
from rollhouse.methods.scalecrafter.dilation import dilated, dispersion
from rollhouse.methods.scalecrafter.textures import rates_at
from rollhouse.nn.corruptions import blurred, resized
from rollhouse.world_models.diffusion.prior import NOTHING, Denoiser
from rollhouse.world_models.diffusion.sampling import gaussian, guided, sample, timesteps

LINEAR = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)


class Normal(Denoiser):
    """Over images `[B, 1, 1, n]`."""

    clips = False

    def __init__(self, covariance, mean=0.0, schedule=LINEAR):
        super().__init__(schedule)
        self.covariance, self.mean = torch.tensor(covariance), mean

    def gain(self, t):
        a = self.levels[int(t)]
        return math.sqrt(1 - a) * torch.linalg.inv(a * self.covariance + (1 - a) * torch.eye(len(self.covariance)))

    def forward(self, noisy, t, condition=NOTHING):
        return (noisy - math.sqrt(self.levels[int(t)]) * self.mean) @ self.gain(t)


def keys(count, seed=0):
    return random.bits(torch.tensor(seed), count)


def test_particles_approach_the_kalman_filter():
    prior, mask, seen = (
        Normal([[1, 0.8], [0.8, 1]]),
        Mask(torch.tensor([[1, 0]])),
        torch.tensor([1.0, 0]).expand(24, 1, 1, 2),
    )
    times, eye = timesteps(prior, 100), torch.eye(2)
    path = measurement_path(mask, seen, [prior.levels[t] for t, _ in times], 0.95, random.fold(keys(24), 0))
    mean, covariance = torch.zeros(24, 2), eye
    for (t, after), measured in zip(times, path, strict=True):
        a, level = prior.levels[t], prior.levels[after]
        gain = covariance[0] / (covariance[0, 0] + 0.05**2 * a)
        mean, covariance = (
            mean + (measured[:, 0, 0, :1] - mean[:, :1]) * gain,
            covariance - torch.outer(gain, covariance[0]),
        )
        move = math.sqrt(level / a) * (eye - math.sqrt(1 - a) * prior.gain(t)) + math.sqrt(
            0.05 * (1 - level)
        ) * prior.gain(t)
        mean, covariance = mean @ move, move @ covariance @ move + 0.95 * (1 - level) * eye

    def error(particles):
        found, sizes = filter_particles(prior, mask, seen, keys(24), 0.05, 100, particles)
        assert (sizes <= particles + 1e-3).all()
        return (found.mean(1)[:, 0, 0, 1] - mean[:, 1]).abs().mean()

    assert error(1000) < 0.04 and 0.25 < error(1) < 0.6


def test_an_operator_is_what_the_wrappers_do_and_solves_its_own_system():
    images, operator = gaussian(keys(2), (3, 16, 24)), operator_of((8, 6), (16, 24), blur=1.5)
    seen = operator(images)
    torch.testing.assert_close(seen, resized(blurred(images, 1.5, None), (8, 6)))
    solved = operator.solve(seen, 0.7, 0.01)
    torch.testing.assert_close(0.7 * operator(operator.adjoint(solved)) + 0.01 * solved, seen)


@pytest.mark.parametrize(("strength", "agreement", "mean"), [(0, 0.5, 0.0), (0.05, 1, 0.76), (0.6, 1, 0.94)])
def test_guidance_keeps_the_code_of_a_sign_codec(strength, agreement, mean):
    def distance(images):
        code = images + (images.sign() - images).detach()
        return torch.linalg.vector_norm(math.sqrt(2 / math.pi) * (1 - code), dim=(1, 2, 3))

    found = sample(Normal([[1.0]]), (1, 1, 1), keys(2000), 1000, distance=distance, strength=strength)
    assert (found > 0).float().mean() == pytest.approx(agreement, abs=0.03)
    assert found.mean() == pytest.approx(mean, abs=0.06)


def test_sampling_within_a_code_doubles_the_squared_error():
    first, second = sample(Normal([[1.0]]), (1, 1, 1), keys(40_000), 250).view(2, -1)
    assert (first - math.sqrt(2 / math.pi) * first.sign()).square().mean() == pytest.approx(0.363, abs=0.02)
    assert (first - second)[first.sign() == second.sign()].square().mean() == pytest.approx(0.727, abs=0.04)


@pytest.mark.parametrize(("stride", "padding"), [(1, 1), (2, 1), (2, 0)])
def test_redilation_keeps_shapes_and_commutes_with_enlarging(stride, padding):
    layer, images = torch.nn.Conv2d(2, 3, 3, stride, padding), gaussian(keys(1), (2, 6, 8))
    torch.testing.assert_close(dilated(layer, (1, 1), False, images), layer(images))
    for rates, disperse in (((1.5, 3), False), ((2, 3), True)):
        assert dilated(layer, rates, disperse, images).shape == layer(images).shape
    if stride == 1:
        large, wanted = (functional.interpolate(own, scale_factor=2) for own in (images, layer(images)))
        torch.testing.assert_close(dilated(layer, (2, 2), False, large), wanted)


def test_dispersion_keeps_a_centre_tap_and_tends_to_padding():
    torch.testing.assert_close(dispersion()[:, 4], torch.eye(25)[12])
    kernel = torch.arange(9.0)
    padded = functional.pad(kernel.view(3, 3), [1] * 4)
    torch.testing.assert_close(dispersion(1e4) @ kernel, padded.flatten(), atol=1e-4, rtol=0)


def test_rates_grow_with_depth_and_shrink_with_time():
    rates = [[down for down, _ in rates_at((4, 1), range(1, 4), step, 35).values()] for step in (0, 12, 30, 35)]
    assert rates == [[2, 3, 4], [2, 2, 3], [2, 2, 2], []]


def test_noise_damped_guidance_cancels_a_shared_error():
    base, told, untold, error = gaussian(keys(4), (5,))
    torch.testing.assert_close(guided(untold, told, untold, 3), 3 * told - 2 * untold)
    torch.testing.assert_close(guided(base, told + error, untold + error, 3), guided(base, told, untold, 3))


def test_distillation_and_its_bootstrapped_form():
    prior, own = (Normal([[1.0]], mean, torch.tensor([0.64])) for mean in (2.0, 3.0))
    images, noise, t = torch.full((20_000, 1, 1, 1), 3.0), gaussian(keys(20_000), (1, 1, 1)), torch.tensor(1)

    def gap(images, second):
        return (
            distillation_gradient(prior, images, t, noise, noise_predictor(prior), second and noise_predictor(second))
            / 0.36
        )

    assert gap(images, None).mean() == pytest.approx(0.48, abs=0.02) and abs(gap(images - 1, None).mean()) < 0.02
    torch.testing.assert_close(gap(images, own), torch.full_like(images, 0.48))
    assert not gap(images, prior).any()


def test_a_ray_through_an_even_cloud():
    assert ray_weights(torch.full((10,), 2.0), 0.05).sum() == pytest.approx(1 - 1 / math.e)
