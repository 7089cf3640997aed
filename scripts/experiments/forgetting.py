"""Cloning CartPole's linear controller on two tasks: by least squares, by an MLP, and by `bc` in the env."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.optimize import isotonic_regression

import rollhouse
from experiments.claims import Options, Recipe, claim, claims_table, estimate, markdown
from rollhouse.agents.continual import expected_forgetting, least_squares_losses, task_matrix
from rollhouse.methods.forgetting.wrappers import Design

ENV, INPUTS = "rollhouse/CartPole-v1", 4
GAINS = (0.1, 0.25, 3.0, 0.7)  # the expert pushes right where this score is positive
SIZES, SHARES = (4, 8, 100), (0, 0.25, 0.5, 0.75, 1)
SEEDS, DRAWS, SAMPLES = 5, 200, 64
MLP_DRAWS, WIDTH, MLP_STEPS, MLP_RATE = 4, 64, 400, 0.1
TASK_STEPS = 2048
# The replay holds one rollout, so nothing of the first task is rehearsed.
CLONE: dict[str, Any] = {"steps": 2 * TASK_STEPS, "task_steps": TASK_STEPS}
CLONE |= {"num_envs": 32, "rollout_steps": 16, "replay_size": 512}
CLONE |= {"env_kwargs": {"max_episode_steps": 100}, "eval_episodes": 32, "ema": False, "progress": False}


def run(options: Options) -> dict[str, Any]:
    seeds = options.seeds(SEEDS)
    samples = {seed: _samples(seed) for seed in seeds}
    points = [_point(size, share, samples, options) for size in SIZES for share in SHARES]
    wide = [point for point in points if point["size"] == SIZES[-1]]
    exact, curves = np.array([p["formula"] for p in wide]), np.array([p["least_squares"]["values"] for p in wide]).T
    # The rule names no curve, so it gets the rising one that best fits the other seeds' measurements.
    rising = [isotonic_regression(np.delete(curves, index, 0).mean(0)).x for index in range(SEEDS)]
    errors = [np.sqrt(np.square(curves - guess).mean(1)).tolist() for guess in (exact, np.array(rising))]
    main = claim(
        "The formula predicts the curve at p = 100",
        "RMS error",
        errors[0],
        baselines={"the best rising curve": errors[1]},
        higher_is_better=False,
    )
    worst = max(point["standard_errors_off"] for point in points)
    parts = [claim("Monte Carlo matches it at every point", "standard errors", [worst], 4, higher_is_better=False)]
    for key, label in (("least_squares", "Least squares"), ("mlp", "The MLP")):
        half, whole = (wide[SHARES.index(share)][key]["values"] for share in (0.5, 1))
        parts.append(claim(f"{label} forgets more halfway at p = 100", "forgetting", half, baselines={"a = 1": whole}))
    return main | {"parts": parts, "points": points}


def _samples(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """States of random play, whitened without centring, and the controller's score of each, at a mean square of 1."""
    env, generator = rollhouse.make(ENV, SAMPLES, "cpu", seed * SAMPLES), torch.Generator().manual_seed(seed)
    env.reset()
    for actions in torch.randint(2, (30, SAMPLES), generator=generator):
        obs = env.step(actions).obs
    assert isinstance(obs, torch.Tensor)
    states = obs.double()
    scores = states @ states.new_tensor(GAINS)
    return torch.linalg.qr(states).Q * SAMPLES**0.5, scores / scores.square().mean().sqrt()


def _point(
    size: int, share: float, samples: Mapping[int, tuple[torch.Tensor, torch.Tensor]], options: Options
) -> dict[str, Any]:
    terms: dict[str, Any] = {"size": size, "dissimilarity": share}
    exact = float(expected_forgetting(size, INPUTS, round(share * size)))
    draws = torch.stack([least_squares_losses(*samples[s], DRAWS, seed=s, **terms)[:, 1, 0] for s in samples])
    off = abs(draws.mean() - exact) / (draws.std() / draws.numel() ** 0.5) if share else 0
    point = terms | {"formula": exact, "standard_errors_off": float(off)}
    point["least_squares"] = estimate(draws.mean(1).tolist())
    losses = torch.stack([_mlp_losses(*samples[seed], Design(seed=seed, **terms)) for seed in samples])
    point |= {"mlp": estimate(losses[:, 1, 0].tolist()), "mlp_fit": float(losses.diagonal(dim1=1, dim2=2).max())}
    if size != SIZES[1]:
        matrices = []
        for seed in samples:
            wrap = [f"task-sequence:size={size},dissimilarity={share},seed={seed}"]
            out = options.runs / f"bc-{size}-{share}-{seed}"
            matrices.append(task_matrix(Recipe("bc", "cpu", CLONE).train(ENV, out, seed, wrap=wrap)))
        point |= {f"bc_{name}": estimate([m.forgetting(name) or 0.0 for m in matrices]) for name in ("loss", "return")}
        point["bc_learned"] = fmean(matrix.scores["return"][0, 0] for matrix in matrices)
    return point


def _mlp_losses(states: torch.Tensor, scores: torch.Tensor, design: Design) -> torch.Tensor:
    """`[tasks, tasks]`: the mean squared error on each task after full-batch descent on each, over a few draws."""
    views, scores = (states @ design.maps(INPUTS, range(MLP_DRAWS))).float(), scores.float()
    generator = torch.Generator().manual_seed(design.seed)
    # One network for each draw, with one ReLU layer, and PyTorch's default scale of weights.
    first, last = (
        ((torch.rand(MLP_DRAWS, *shape, generator=generator) * 2 - 1) / shape[0] ** 0.5).requires_grad_()
        for shape in ((design.size, WIDTH), (WIDTH, 1))
    )

    def loss(task: int) -> torch.Tensor:
        return (((views[:, task] @ first).relu() @ last)[..., 0] - scores).square().mean()

    rows = []
    for task in range(design.tasks):
        for _ in range(MLP_STEPS):
            for weights, gradient in zip((first, last), torch.autograd.grad(loss(task), (first, last)), strict=True):
                weights.data -= MLP_RATE * MLP_DRAWS / 2 * gradient
        rows.append([loss(other).item() for other in range(design.tasks)])
    return torch.tensor(rows)


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    def cell(point: Mapping[str, Any], key: str, form: str) -> str:
        figure = point.get(key)
        return f"{figure['mean']:{form}} ± {figure['ci'][1] - figure['mean']:{form}}" if figure else ""

    columns = (("least_squares", ".3f"), ("mlp", ".3f"), ("bc_loss", ".2f"), ("bc_return", ".0f"))
    rows = [
        [str(p["size"]), f"{p['dissimilarity']:g}", f"{p['formula']:.3f}", *(cell(p, *column) for column in columns)]
        for p in result["points"]
        if p["dissimilarity"] and p.get("bc_loss")  # the plot has the other sizes
    ]
    header = ["p", "a", "Formula", "Least squares", "MLP", "`bc`: rise in wrong actions", "`bc`: fall in return"]
    return {"claims": claims_table(result), "curves": markdown(header, rows)}


def plot(result: Mapping[str, Any], figure: Any) -> None:
    for axes, size in zip(figure.subplots(1, len(SIZES)), SIZES, strict=True):
        exact = [float(expected_forgetting(size, INPUTS, changed)) for changed in range(size + 1)]
        axes.plot(np.arange(size + 1) / size, exact, color="black", label="formula")
        for key, label, form in (("least_squares", "least squares", "o"), ("mlp", "MLP", "s--")):
            figures = [point[key] for point in result["points"] if point["size"] == size]
            errors = [one["ci"][1] - one["mean"] for one in figures]
            axes.errorbar(SHARES, [one["mean"] for one in figures], errors, fmt=form, markersize=4, label=label)
        axes.set(title=f"p = {size}, d = {INPUTS}", xlabel="Dissimilarity")
    figure.axes[0].set_ylabel("Forgetting")
    figure.axes[0].legend()
