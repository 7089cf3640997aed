"""CPU kernels for tanh of a Gaussian. A test holds them equal to `SquashedGaussian` under autograd.

Outputs are the means and then the logarithms of the deviations.
"""

import math

import numba
import numpy as np

from rollhouse.engine.tensors import Floats

LEAST_LOG_STD, MOST_LOG_STD = -20.0, 2.0


@numba.njit(cache=True)
def draw(outputs: Floats, noise: Floats) -> tuple[Floats, Floats]:
    """The choices and their log-probabilities."""
    rows, size = noise.shape
    choices, log_probs = np.empty((rows, size), np.float32), np.empty(rows, np.float32)
    for row in range(rows):
        total = size * math.log(2 * math.pi) / 2
        for part in range(size):
            log_std = min(max(outputs[row, size + part], LEAST_LOG_STD), MOST_LOG_STD)
            unsquashed = outputs[row, part] + noise[row, part] * math.exp(log_std)
            tail = math.exp(-2 * abs(unsquashed))
            choices[row, part] = math.copysign((1 - tail) / (1 + tail), unsquashed)
            total += noise[row, part] ** 2 / 2 + log_std + 2 * (math.log(2 / (1 + tail)) - abs(unsquashed))
        log_probs[row] = -total
    return choices, log_probs


@numba.njit(cache=True)
def gradient(
    outputs: Floats, noise: Floats, choices: Floats, slope: Floats, temperature: float, weights: Floats
) -> Floats:
    """By the outputs, of the weighted sum of `temperature * log_prob - value`. `slope` is by the choices."""
    found, size = np.empty(outputs.shape, np.float32), noise.shape[1]
    for row in range(len(noise)):
        for part in range(size):
            choice, log_std = choices[row, part], outputs[row, size + part]
            by_mean = 2 * temperature * choice - slope[row, part] * (1 - choice * choice)
            free = LEAST_LOG_STD <= log_std <= MOST_LOG_STD
            by_log_std = by_mean * noise[row, part] * math.exp(log_std) - temperature if free else 0.0
            found[row, part], found[row, size + part] = weights[row] * by_mean, weights[row] * by_log_std
    return found
