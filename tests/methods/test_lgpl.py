import json

import numpy as np
import pytest
import torch
from lamps import LAMP, Lamp
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import rollhouse
from rollhouse.cli import main
from rollhouse.data.coco import coco_document, read_coco
from rollhouse.envs.rearrange import export_boxes
from rollhouse.envs.wrappers import wrap
from rollhouse.errors import InputError
from rollhouse.methods.lgpl.detector import apply_offsets, iou, offsets
from rollhouse.methods.lgpl.network import LGPL, Transfer
from rollhouse.nn.corruptions import to_unit

SIDE, CLASSES = 32, ("red", "green")


def enlarged(slots, factor):
    return torch.cat([slots[..., :1], apply_offsets(slots[..., 1:], torch.tensor([1, 1, factor, factor]).log())], -1)


def squares(folder, count, seed, factor=1.0):
    """One square of either colour in each image. Returns the file, and the true slots."""
    folder.mkdir()
    draw, slots = np.random.default_rng(seed), []
    for index in range(count):
        kind, (x, y), side = draw.integers(2), draw.integers(4, 16, 2), draw.integers(8, 12)
        frame = np.zeros((SIDE, SIDE, 3), np.uint8)
        frame[y : y + side, x : x + side, kind] = 255
        Image.fromarray(frame).save(folder / f"{index}.png")
        slots.append([[kind + 1, x / SIDE, y / SIDE, (x + side) / SIDE, (y + side) / SIDE]])
    slots = torch.tensor(slots, dtype=torch.float32)
    document = coco_document([f"{n}.png" for n in range(count)], (SIDE, SIDE), enlarged(slots, factor), CLASSES)
    (folder / "boxes.json").write_text(json.dumps(document))
    return folder / "boxes.json", slots


def ap75(truth, slots):
    known = COCO(str(truth))
    scored = slots if slots.shape[-1] == 6 else torch.nn.functional.pad(slots, (0, 1), value=1)
    scoring = COCOeval(known, known.loadRes(coco_document([], (SIDE, SIDE), scored, CLASSES)["annotations"]), "bbox")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return scoring.stats[2]


def test_boxes_a_quarter_too_large(tmp_path):
    path, target = squares(tmp_path / "target", 4, 0)
    source = enlarged(target, 1.25)
    torch.testing.assert_close(iou(source[..., 1:], target[..., 1:]), torch.full((4, 1), 0.64))
    by = offsets(source[..., 1:], target[..., 1:])
    torch.testing.assert_close(by, torch.tensor([0, 0, -0.2231, -0.2231]).expand(4, 1, 4), atol=1e-4, rtol=0)
    corrected = torch.cat([source[..., :1], apply_offsets(source[..., 1:], by)], -1)
    assert ap75(path, source) == 0 and ap75(path, corrected) == pytest.approx(1)


def test_an_idle_head_changes_nothing_and_its_loss_spares_the_generator():
    transfer, images = Transfer(8, 2, 1, 0.01), torch.rand(2, 3, SIDE, SIDE)
    slots = torch.tensor([[[1, 0.1, 0.2, 0.9, 0.8], [0, 0, 0, 0, 0]]]).repeat(2, 1, 1)
    transfer.head_loss(transfer.backbone(images), slots, 0, torch.tensor(0)).backward()
    assert all(weights.grad is None for weights in transfer.generators.parameters())
    assert all(weights.grad.any() for weights in transfer.backbone.parameters())
    torch.nn.init.zeros_(transfer.head[-1].weight)
    transfer.thresholds.zero_()
    torch.testing.assert_close(transfer(images, slots), slots)
    transfer.thresholds[1] = 0.9
    assert not transfer(images, slots).any()


def test_from_two_coco_files_to_a_third_and_to_slots(tmp_path):
    (source, truth), (target, _) = squares(tmp_path / "source", 64, 0, 1.4), squares(tmp_path / "target", 30, 1)
    files = {"source": [source], "target": target, "env_kwargs": {"side": SIDE}}
    quick = {"steps": 2048, "minibatch_size": 8, "width": 16, "progress": False}
    folder = rollhouse.fit("lgpl", LAMP, out=tmp_path / "lgpl", **files, **quick).path
    command = ["data", "relabel", str(source), "--model", str(folder), "--out", str(tmp_path / "new" / "boxes.json")]
    assert main(command) == 0 and main(command) == 2
    new = read_coco(tmp_path / "new" / "boxes.json")
    assert iou(new.slots(CLASSES)[..., 1:], truth[..., 1:]).mean() > 0.75  # from 0.51
    test = squares(tmp_path / "test", 16, 2)[0]
    assert ap75(test, LGPL.load(folder).detect(to_unit(read_coco(test).frames((SIDE, SIDE))), 2)) > 0.5
    assert torch.equal(new.frames((SIDE, SIDE)), read_coco(source).frames((SIDE, SIDE)))

    env = wrap(Lamp(2, side=48), [f"lgpl:{folder},slots=3,threshold=0"])
    assert {key: value.shape for key, value in env.reset().obs.items()} == {"rgb": (2, 48, 48, 3), "slots": (2, 3, 6)}
    assert wrap(Lamp(), [f"lgpl:{folder},image=0"]).reset().obs.keys() == {"slots"}


def test_relabelling_keeps_what_it_does_not_change(tmp_path):
    path, slots = squares(tmp_path / "set", 2, 0)
    document = json.loads(path.read_text()) | {"licenses": ["mine"]}
    document["annotations"][0] |= {"segmentation": [[1, 2]], "note": "kept"}
    document["annotations"].append(crowd := document["annotations"][0] | {"id": 9, "iscrowd": 1})
    path.write_text(json.dumps(document))
    written = json.loads(read_coco(path).relabelled(slots * torch.tensor([1, 0]).view(2, 1, 1), path))
    first = {key: value for key, value in document["annotations"][0].items() if key != "segmentation"}
    assert written == document | {"annotations": [first, crowd]}


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"bbox": [1, 2, -3, 4]}, r"annotations\[0\] needs a bbox"),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, "needs a bbox"),
        ("annotations", {"image_id": 77}, "names an image or a category that the file lacks"),
        ("images", {"id": 2}, "each with an id of its own"),
        ("images", {"width": "wide"}, "lacks a valid 'width'"),
        ("images", {"file_name": "gone.png"}, "cannot read the picture .*gone.png"),
        ("categories", {"name": "blue"}, "'blue', which is not among"),
    ],
)
def test_bad_files_are_named(tmp_path, part, change, message):
    path, _ = squares(tmp_path / "set", 8, 0)
    document = json.loads(path.read_text())
    document[part][0] |= change
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        read_coco(path).frames((SIDE, SIDE)), read_coco(path).slots(CLASSES)


def test_the_simulators_visible_boxes_lie_within_its_whole_ones(tmp_path):
    folder = export_boxes(tmp_path / "frames", 3, apartments=[1])
    whole, visible = (COCO(str(folder / f"{name}.json")).dataset["annotations"] for name in ("whole", "visible"))

    def inside(box, outer):
        (x, y, w, h), (left, top, width, height) = box["bbox"], outer["bbox"]
        same = all(box[key] == outer[key] for key in ("image_id", "category_id"))
        return same and left <= x and top <= y and x + w <= left + width and y + h <= top + height

    assert visible and all(any(inside(box, outer) for outer in whole) for box in visible)
    assert sum(box["area"] for box in visible) < 0.7 * sum(box["area"] for box in whole)
