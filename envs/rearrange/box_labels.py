"""Frames of the simulator with their objects' boxes, in two conventions, as COCO files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from rollhouse.data.coco import coco_document
from rollhouse.data.pictures import png_bytes
from rollhouse.engine import random
from rollhouse.envs.rearrange.scene.apartments import TRAIN_APARTMENTS
from rollhouse.envs.rearrange.scene.camera import Camera, Scene
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, REACH, RECEPTACLES, SLOTS, SURFACES
from rollhouse.errors import InputError
from rollhouse.stored import require_new, write_new

SMALLEST, FILLED, CHUNK = 6 / 64, 0.4, 256


def export_boxes(
    folder: str | os.PathLike[str],
    frames: int,
    *,
    seed: int = 0,
    apartments: Sequence[int] = TRAIN_APARTMENTS,
    resolution: int = 64,
) -> Path:
    """Write views of random tables to the new `folder`, as PNG files with `whole.json` and `visible.json`.

    The first boxes each object's bounding cube, hidden parts included. The second boxes only the pixels that show, and
    leaves out an object whose longer side is then under 6/64 of the frame.
    """
    if frames < 1 or seed < 0:
        raise InputError(f"frames must be at least 1 and seed at least 0, not {frames} and {seed}")
    target, camera = require_new(folder), Camera(apartments, resolution)
    files, labels = [f"{index:06}.png" for index in range(frames)], {"whole": [], "visible": []}  # type: ignore[var-annotated]
    for rows in torch.arange(frames).split(CHUNK):
        scene = _scenes(random.fold(rows + random.derive_seed(seed, "boxes"), 0), len(apartments))
        drawn = camera.draw(scene, boxes=True)
        large = (drawn["boxes"][..., 3:] - drawn["boxes"][..., 1:3]).amax(-1, keepdim=True) >= SMALLEST - 1e-6
        labels["whole"].append(camera.whole_boxes(scene))
        labels["visible"].append(drawn["boxes"] * large)
        for row, frame in zip(rows.tolist(), drawn["rgb"].numpy(), strict=True):
            write_new(target / files[row], png_bytes(frame))
    for name, slots in labels.items():
        document = coco_document(files, (resolution, resolution), torch.cat(slots), CATEGORIES)
        write_new(target / f"{name}.json", json.dumps(document).encode())
    return target


def _scenes(key: Tensor, apartments: int) -> Scene:
    keys, shape = random.bits(key, 5).unbind(1), (len(key), len(RECEPTACLES), SLOTS)
    tables = torch.tensor([spot for spot, (receptacle, _) in enumerate(REACH.values()) if receptacle in SURFACES])
    kinds = 1 + random.integers(keys[0], shape[1] * SLOTS + 1, len(CATEGORIES))
    slots = kinds[:, 1:] * (random.uniform(keys[1], shape[1] * SLOTS) < FILLED)
    held = kinds[:, 0] * (random.uniform(keys[2], 1)[:, 0] < 0.5)
    apartment = random.integers(keys[3], 1, apartments)[:, 0]
    spot = tables[random.integers(keys[4], 1, len(tables))[:, 0]]
    closed = torch.zeros(len(key), len(DOORS), dtype=torch.bool)
    return Scene(apartment, spot, slots.view(shape).to(torch.uint8), held, closed)
