"""Box labels in COCO's JSON, whose `file_name`s are relative to the file's folder."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor

from rollhouse.data.pictures import read_picture
from rollhouse.errors import InputError
from rollhouse.records import read_json

Record = dict[str, Any]


@dataclass(frozen=True)
class Coco:
    """A validated COCO file. Get one from `read_coco`."""

    path: Path
    document: Record
    names: dict[Any, str]  # by category id
    boxes: list[list[Record]]  # each image's annotations, without those of crowds

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.names.values()))

    def frames(self, size: tuple[int, int]) -> Tensor:
        """`[images, height, width, 3]`, each stretched to `size`."""
        frames = np.empty((len(self.boxes), *size, 3), np.uint8)
        for frame, image in zip(frames, self.document["images"], strict=True):
            picture = read_picture(path := self.path.parent / image["file_name"])
            if picture.size[::-1] == (image["width"], image["height"]) != picture.size:  # labelled without its EXIF
                picture = read_picture(path, upright=False)
            frame[:] = np.asarray(picture.resize(size[::-1], Resampling.BICUBIC))
        return torch.from_numpy(frames)

    def slots(self, classes: Sequence[str]) -> Tensor:
        """`[images, most boxes, 5]` of class (from 1, by name; 0 is empty) and corners, as fractions of the image."""
        number = {name: index for index, name in enumerate(classes, 1)}
        slots = np.zeros((len(self.boxes), max(1, *map(len, self.boxes)), 5), np.float32)
        for row, image, boxes in zip(slots, self.document["images"], self.boxes, strict=True):
            for slot, box in zip(row, boxes, strict=False):
                if (name := self.names[box["category_id"]]) not in number:
                    raise InputError(f"{self.path} labels a {name!r}, which is not among the target's classes")
                (x, y, width, height), sides = box["bbox"], [image["width"], image["height"]] * 2
                slot[:] = number[name], *(np.array([x, y, x + width, y + height]) / sides).clip(0, 1)
        return torch.from_numpy(slots)

    def relabelled(self, slots: Tensor, path: Path) -> bytes:
        """The file to store at `path`: with each box as its slot has it, or left out if that is empty.

        All else is kept, except the segmentations of changed boxes.
        """
        changed: dict[int, Record | None] = {}
        for image, boxes, row in zip(self.document["images"], self.boxes, slots.tolist(), strict=True):
            for box, slot in zip(boxes, row, strict=False):
                kept = {key: value for key, value in box.items() if key != "segmentation"}
                changed[id(box)] = kept | _extent(slot, image["width"], image["height"]) if slot[0] else None
        annotations = [new for box in self.document["annotations"] if (new := changed.get(id(box), box))]
        images = [
            image | {"file_name": Path(os.path.relpath(self.path.parent / image["file_name"], path.parent)).as_posix()}
            for image in self.document["images"]
        ]
        return json.dumps(self.document | {"images": images, "annotations": annotations}).encode()


def read_coco(path: str | os.PathLike[str]) -> Coco:
    """Read and validate a COCO file, without opening its images."""
    name = os.fspath(path)
    document = read_json(name, "COCO file")

    def records(part: str, **kinds: Any) -> list[Record]:
        if not isinstance(document, dict) or not isinstance(found := document.get(part), list):
            raise InputError(f"{name} is not a COCO file: it needs a list of {part!r}")
        for index, record in enumerate(found):
            for field, kind in kinds.items():
                if not isinstance(record, dict) or not isinstance(record.get(field), kind):
                    raise InputError(f"{name}: {part}[{index}] lacks a valid {field!r}")
        if "id" in kinds and len({record["id"] for record in found}) < max(1, len(found)):
            raise InputError(f"{name} needs one or more {part}, each with an id of its own")
        return found

    names = {category["id"]: category["name"] for category in records("categories", id=int | str, name=str)}
    images = records("images", id=int | str, file_name=str, width=int | float, height=int | float)
    boxes: dict[Any, list[Record]] = {image["id"]: [] for image in images}
    for index, image in enumerate(images):
        if not all(0 < image[side] < 2**31 for side in ("width", "height")):
            raise InputError(f"{name}: images[{index}] needs a width and a height above 0")
    for index, box in enumerate(records("annotations", image_id=int | str, category_id=int | str, bbox=list)):
        numbers = [value for value in box["bbox"] if isinstance(value, int | float) and abs(value) < 2**31]
        if len(numbers) != 4 or len(box["bbox"]) != 4 or min(numbers[2:]) < 0 or math.isnan(sum(numbers)):
            raise InputError(f"{name}: annotations[{index}] needs a bbox of [x, y, width, height], not {box['bbox']}")
        if box["image_id"] not in boxes or box["category_id"] not in names:
            raise InputError(f"{name}: annotations[{index}] names an image or a category that the file lacks")
        if not box.get("iscrowd"):
            boxes[box["image_id"]].append(box)
    return Coco(Path(name).expanduser().absolute(), document, names, list(boxes.values()))


def coco_document(files: Sequence[str], size: tuple[int, int], slots: Tensor, classes: Sequence[str]) -> Record:
    """COCO's JSON for images of one size and `[images, boxes, 5]` slots. A sixth column is a detection's score."""
    height, width = size
    boxes = [
        {"image_id": image, "category_id": int(slot[0]), "iscrowd": 0}
        | _extent(slot, width, height)
        | dict(zip(["score"], slot[5:], strict=False))
        for image, row in enumerate(slots.tolist(), 1)
        for slot in row
        if slot[0]
    ]
    return {
        "info": {},
        "images": [{"id": n, "file_name": file, "width": width, "height": height} for n, file in enumerate(files, 1)],
        "annotations": [{"id": n, **box} for n, box in enumerate(boxes, 1)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(classes, 1)],
    }


def _extent(slot: Sequence[float], width: float, height: float) -> Record:
    _, left, top, right, bottom = slot[:5]
    box = [round(value, 3) for value in (left * width, top * height, (right - left) * width, (bottom - top) * height)]
    return {"bbox": box, "area": round(box[2] * box[3], 3)}
