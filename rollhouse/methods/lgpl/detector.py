"""A small CenterNet-style detector: a heat map of centres for each class, with a box regressed at each.

Boxes travel as slots `[B, K, 5]` of class (from 1; 0 is padding), left, top, right and bottom, as fractions of the
frame.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDE = 4


def iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of corners `[..., 4]` that broadcast."""
    shared = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).clamp(min=0).prod(-1)
    areas = _sides(first).prod(-1) + _sides(second).prod(-1)
    return shared / (areas - shared).clamp(min=1e-12)


def offsets(boxes: Tensor, targets: Tensor) -> Tensor:
    """How far each target's centre lies from its box's, in the box's sides, and the logarithms of their ratios."""
    sides = _sides(boxes).clamp(min=1e-4)
    shift = (_centres(targets) - _centres(boxes)) / sides
    return torch.cat([shift, (_sides(targets).clamp(min=1e-4) / sides).log()], -1)


def apply_offsets(boxes: Tensor, by: Tensor) -> Tensor:
    """The inverse of `offsets`."""
    centres, sides = _centres(boxes) + by[..., :2] * _sides(boxes), _sides(boxes) * by[..., 2:].clamp(max=8).exp()
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def _sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] + boxes[..., :2]) / 2


class Backbone(nn.Module):
    """Four layers, to a map of features at a quarter of the resolution."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

        self.stem = nn.Sequential(layer(3, width // 2, 4, 2), layer(width // 2, width, 4, 2))
        self.body = nn.Sequential(layer(width, width, 3, 1), layer(width, width, 3, 1))

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem((images - 0.5).contiguous(memory_format=torch.channels_last))
        return features + self.body(features)


class CentreHead(nn.Module):
    """The heat map and box regression, on features `[B, width, rows, columns]`."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, 2 * width)
        self.heat, self.box = nn.Linear(2 * width, classes), nn.Linear(2 * width, 4)
        nn.init.constant_(self.heat.bias, -math.log(100 * classes))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[B, rows, columns, classes]`, and each cell's box as offsets from a square of two cells."""
        hidden = self.hidden(features.permute(0, 2, 3, 1)).relu()
        return self.heat(hidden), self.box(hidden)

    def loss(self, features: Tensor, slots: Tensor) -> Tensor:
        """A focal loss on the centres, and an L1 loss on the boxes of the four cells nearest to each."""
        logits, predicted = self(features)
        grid = slots.new_tensor([logits.shape[2], logits.shape[1]])
        image, slot = (slots[..., 0] > 0).nonzero().unbind(1)
        kind, boxes = slots[image, slot, 0].long() - 1, slots[image, slot, 1:]
        centres = _centres(boxes) * grid
        around = slots.new_tensor([[0, 0], [-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]]).unsqueeze(1)
        x, y = (centres + around).clamp(min=0).minimum(grid - 1).long().unbind(-1)
        weight = torch.ones_like(logits)
        weight[image, y[1:], x[1:], kind] = 0.1  # a near miss is hardly wrong
        weight[image, y[0], x[0], kind] = 0
        hits = logits[image, y[0], x[0], kind]
        misses = (weight * logits.sigmoid().square() * functional.softplus(logits)).sum()
        heat = misses + ((-hits).sigmoid().square() * functional.softplus(-hits)).sum()
        wanted = offsets(_anchors(torch.stack([x[1:], y[1:]], -1), grid), boxes.expand(4, -1, -1))
        return (heat + (predicted[image, y[1:], x[1:]] - wanted).abs().sum() / 2) / max(1, len(image))

    def detect(self, features: Tensor, count: int) -> Tensor:
        """`[B, count, 6]`: slots with a score, the highest first. Non-maximum suppression scores duplicates 0."""
        logits, predicted = self(features)
        grid = torch.stack([logits.new_full((), logits.shape[2]), logits.new_full((), logits.shape[1])])
        best, kind = logits.flatten(1, 2).max(-1)
        scores, cell = best.sigmoid().topk(min(3 * count, best.shape[1]))
        places = torch.stack([cell % logits.shape[2], cell // logits.shape[2]], -1)
        chosen = predicted.flatten(1, 2).take_along_dim(cell.unsqueeze(-1), 1)
        boxes = apply_offsets(_anchors(places, grid), chosen).clamp(0, 1)
        scores = scores * (iou(boxes.unsqueeze(1), boxes.unsqueeze(2)).triu(1).amax(1) < 0.5)
        found = torch.cat([kind.gather(1, cell).unsqueeze(-1) + 1, boxes, scores.unsqueeze(-1)], -1)
        kept = found.take_along_dim(scores.topk(min(count, scores.shape[1])).indices.unsqueeze(-1), 1)
        return functional.pad(kept, (0, 0, 0, count - kept.shape[1]))


def _anchors(cells: Tensor, grid: Tensor) -> Tensor:
    return torch.cat([(cells - 0.5) / grid, (cells + 1.5) / grid], -1)


class Detector(nn.Module):
    """From images `[B, 3, H, W]`, from 0 to 1, to `count` scored slots `[B, count, 6]`."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.backbone, self.head = Backbone(width), CentreHead(width, classes)

    def loss(self, images: Tensor, slots: Tensor) -> Tensor:
        return self.head.loss(self.backbone(images), slots)

    def forward(self, images: Tensor, count: int) -> Tensor:
        return self.head.detect(self.backbone(images), count)
