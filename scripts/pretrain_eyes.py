"""Train LangRearrange's visual encoder on the simulator's own labels, in the training apartments, and score it."""

import json
import sys
import time
from pathlib import Path
from typing import Literal

import torch
import tyro
from torch import Tensor
from torch.nn import functional

from rollhouse.agents.pretrained.eyes import (
    RESOLUTION,
    WEIGHTS,
    WINDOW_COLUMNS,
    WINDOW_ROWS,
    Eyes,
    load_eyes,
    save_eyes,
)
from rollhouse.agents.pretrained.eyes_data import LabelledScenes, score
from rollhouse.agents.pretrained.eyes_randomisation import RandomLooks, random_grids, random_light
from rollhouse.agents.pretrained.robust_eyes import ROBUST_WEIGHTS, RobustEyes
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange.scene.apartments import TEST_APARTMENTS, TRAIN_APARTMENTS, VALIDATION_APARTMENTS
from rollhouse.envs.rearrange.world import SLOTS
from rollhouse.nn.optim import annealed
from rollhouse.nn.soap import ConvolutionSoap

BATCH = 128
LEARNING_RATE = 4e-3
SCORED_FRAMES = 50_000
STEPS = {"plain": 14_000, "robust": 6_500}
ROBUST_BATCH, CROPS, RANDOM_VARIANTS = 56, 6, 200  # frames, the slots cropped from each, and sprites for a category


def nearest_windows(scenes: LabelledScenes) -> Tensor:
    """[spots, slots]: the window that is taught to name each slot's object."""
    windows = torch.tensor([(x, y) for y in WINDOW_ROWS for x in WINDOW_COLUMNS]) / RESOLUTION
    return (scenes.slot_centres()[:, :, None] - windows).norm(dim=-1).argmin(-1)


def loss_of(logits: Tensors, labels: Tensors, windows: Tensor) -> Tensor:
    """Each object must be named in its own window, and a category that is absent in none."""
    named, faced = logits["windows"], labels["faced"]
    own = named.flatten(1).gather(1, windows * named.shape[-1] + (faced - 1).clamp(min=0))
    missed = (functional.softplus(-own) * (faced > 0)).sum(1)
    invented = (functional.softplus(named).sum(1) * ~labels["present"]).sum(1)
    return (
        (missed + invented).mean()
        + functional.cross_entropy(logits["held"], labels["held"])
        + room_loss(logits, labels)
    )


def room_loss(logits: Tensors, labels: Tensors) -> Tensor:
    door = functional.binary_cross_entropy_with_logits(logits["open"][:, 0], labels["open"].float())
    return door + sum(functional.cross_entropy(logits[name], labels[name]) for name in ("spot", "left", "right"))


def retinted(frames: Tensor, generator: torch.Generator) -> Tensor:
    """Under slightly different light, so that the exact colours of the few apartments can't be learned by heart."""
    gains = 1 + 0.04 * torch.randn(len(frames), 1, 1, generator=generator)
    gains = gains + 0.025 * torch.randn(len(frames), 1, 3, generator=generator)
    return frames.flatten(2).float().mul_(gains.repeat(1, 1, RESOLUTION)).view(frames.shape)


def train(steps: int, seed: int, looks: str) -> Eyes:
    torch.manual_seed(seed)
    eyes, scenes = Eyes(), LabelledScenes(TRAIN_APARTMENTS, seed, looks=looks)
    torch.nn.init.constant_(eyes.get_parameter("namer.2.bias"), -5)  # most windows hold none of a category
    windows = nearest_windows(scenes)
    optimiser = torch.optim.AdamW(eyes.parameters(), LEARNING_RATE, (0.9, 0.98), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 200, 1 - step / steps))
    for step in range(steps):
        scene, labels = scenes.sample(BATCH)
        frames = retinted(scenes.frames(scene), scenes.generator)
        loss = loss_of(eyes.logits(frames), labels, windows[scene.spot])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(eyes.parameters(), 5.0)
        optimiser.step()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", file=sys.stderr)
    return eyes


def train_robust(steps: int, seed: int) -> RobustEyes:
    """The layers that read the room begin as those of the plain encoder."""
    torch.manual_seed(seed)
    eyes, scenes = RobustEyes(), LabelledScenes(TRAIN_APARTMENTS, seed, looks=RandomLooks(variants=RANDOM_VARIANTS))
    eyes.load_state_dict(load_eyes().state_dict(), strict=False)
    eyes.squares.copy_(scenes.slot_squares()[: len(eyes.squares)])
    eyes.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    optimiser, generator = ConvolutionSoap(eyes, 5.0, 0.05, 1e-8), scenes.generator
    for step in range(steps):
        scene, labels = scenes.sample(ROBUST_BATCH)
        frames, squares = random_light(scenes.frames(scene), generator), eyes.squares[labels["spot"]]
        # Most slots are empty, and easy.
        slots = (0.7 * (labels["faced"] > 0) + torch.rand(ROBUST_BATCH, SLOTS, generator=generator)).topk(CROPS).indices
        chosen = torch.arange(ROBUST_BATCH).unsqueeze(1), functional.pad(slots, (0, 1), value=SLOTS)
        classes = torch.cat([labels["faced"], labels["held"].unsqueeze(1)], 1)[chosen]
        named = eyes.classify(frames, squares[chosen], random_grids(classes.shape, generator))
        naming = functional.cross_entropy(named.flatten(0, 1), classes.flatten())
        room = room_loss(eyes.read_room(frames)[0], labels)
        optimiser.minimize(naming + room, 0.6 * LEARNING_RATE * annealed(step, steps))
        if step % 500 == 0:
            print(f"step {step} of {steps}: objects {naming.item():.3f}, room {room.item():.3f}", file=sys.stderr)
    return eyes


def main(
    encoder: Literal["plain", "robust"] = "plain",
    steps: int | None = None,
    seed: int = 0,
    weights: Path | None = None,
    apartments: Literal["validation", "test"] = "validation",
    looks: Literal["fixed", "varied", "novel"] = "fixed",
    out: Path | None = None,
) -> None:
    """Train LangRearrange's visual encoder, and print its scores in unseen apartments as JSON.

    Args:
        encoder: That of pretrained:rearrange-eyes, or of pretrained:rearrange-eyes-robust.
        steps: Gradient steps; by default, as shipped. With 0, the weights that are there are only scored.
        seed: Of the first weights and of the scenes.
        weights: The encoder's file, by default the shipped one.
        apartments: Where to score. Tune on validation.
        looks: The objects' variants, as in the env. Those of novel are only for scoring. The robust encoder
            trains on random ones, whichever are scored.
        out: A file for the scores.
    """
    torch.set_flush_denormal(True)  # the gradients of confident outputs are tiny, and denormals are slow
    kind, shipped = (Eyes, WEIGHTS) if encoder == "plain" else (RobustEyes, ROBUST_WEIGHTS)
    steps, weights = STEPS[encoder] if steps is None else steps, weights or shipped
    if steps > 0 and looks == "novel":
        sys.exit("the novel looks are held out: score on them with --steps 0")
    if steps > 0:
        began = time.process_time()
        weights.parent.mkdir(parents=True, exist_ok=True)
        save_eyes(train(steps, seed, looks) if kind is Eyes else train_robust(steps, seed), weights)
        print(f"trained in {time.process_time() - began:.0f} s of CPU time", file=sys.stderr)
    seeds = TEST_APARTMENTS if apartments == "test" else VALIDATION_APARTMENTS
    scores = score(load_eyes(weights, kind), LabelledScenes(seeds, seed, looks=looks), SCORED_FRAMES)
    text = json.dumps(
        {"version": 1, "name": "eyes", "apartments": apartments, "frames": SCORED_FRAMES, **scores}, indent=2
    )
    print(text)
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text + "\n")


if __name__ == "__main__":
    tyro.cli(main)
