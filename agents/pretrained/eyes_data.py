"""Random LangRearrange scenes with ground-truth labels, to train and score the vision encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollhouse.agents.pretrained.eyes import OUTPUTS, RESOLUTION, RoomEncoder
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.rearrange.scene.apartments import neighbours
from rollhouse.envs.rearrange.scene.camera import Camera, Scene
from rollhouse.envs.rearrange.scene.looks import Looks, read_looks
from rollhouse.envs.rearrange.scene.room import PLACE_OF_SPOT
from rollhouse.envs.rearrange.scene.variants import DRAWN, sprites_of
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, REACH, RECEPTACLES, SLOTS, SPOTS, START_POSES, SURFACES

_REACH = [*REACH.values(), *[(None, None)] * START_POSES]
_FACED = torch.tensor([RECEPTACLES.index(receptacle) if receptacle else -1 for receptacle, _ in _REACH])
_DOOR = torch.tensor([DOORS.index(door) if door else -1 for _, door in _REACH])
_PLACE = torch.tensor(PLACE_OF_SPOT)
_SPOT_WEIGHTS = torch.tensor([3.0 if receptacle in SURFACES else 1.0 for receptacle, _ in _REACH])
_COUNT_WEIGHTS = torch.tensor([2.0, 2, *[4] * 8, *[1] * 6, 2])  # of 0 to 16 objects on a receptacle


class LabelledScenes:
    """A seeded sampler of scenes in the given apartments. `looks` is as in the env, or holds the variants."""

    def __init__(
        self, apartments: Sequence[int], seed: int, resolution: int = RESOLUTION, looks: str | Looks = "fixed"
    ) -> None:
        self._variants = DRAWN[looks][0] if isinstance(looks, str) else range(looks.variants)
        drawn = read_looks(None, None, self._variants.stop) if isinstance(looks, str) else looks
        self.camera = Camera(apartments, resolution, looks=drawn)
        self.generator = torch.Generator().manual_seed(seed)
        names = [*RECEPTACLES, None]
        # The last row, which -1 picks, is for spots that face no receptacle.
        pairs = [[*neighbours(apartment).values(), (None, None)] for apartment in apartments]
        self._beside = torch.tensor([[[names.index(name) for name in pair] for pair in row] for row in pairs])

    def sample(self, count: int) -> tuple[Scene, Tensors]:
        """Scenes, and labels named as `OUTPUTS`. `faced` holds the slots in sight on the faced receptacle."""

        def uniform(*shape: int) -> Tensor:
            return torch.rand(count, *shape, generator=self.generator)

        def categories(*shape: int) -> Tensor:
            return torch.randint(1, len(CATEGORIES) + 1, (count, *shape), generator=self.generator)

        rows = torch.arange(count)
        apartment = torch.randint(len(self._beside), (count,), generator=self.generator)
        spot = torch.multinomial(_SPOT_WEIGHTS, count, True, generator=self.generator)
        counts = torch.multinomial(_COUNT_WEIGHTS, count * len(RECEPTACLES), True, generator=self.generator)
        filled = uniform(len(RECEPTACLES), SLOTS).argsort(-1) < counts.view(count, -1, 1)
        slots = (categories(len(RECEPTACLES), SLOTS) * filled).to(torch.uint8)
        held = categories() * (uniform() < 0.6)
        receptacle, door = _FACED[spot], _DOOR[spot]
        in_reach = torch.arange(len(DOORS)) == door[:, None]
        doors = uniform(len(DOORS)) < torch.where(in_reach, 0.6, 0.5 * (uniform(1) < 0.6))
        is_open = (doors & in_reach).any(1)
        faced = slots[rows, receptacle].long() * ((receptacle >= 0) & ((door < 0) | is_open))[:, None]
        left, right = self._beside[apartment, receptacle].unbind(-1)
        present = torch.zeros(count, len(CATEGORIES) + 1, dtype=torch.bool).scatter_(1, faced, True)[:, 1:]
        labels = {"present": present, "held": held, "spot": spot.clamp(max=len(SPOTS)), "open": is_open}
        return Scene(apartment, spot, slots, held, doors), labels | {"left": left, "right": right, "faced": faced}

    def frames(self, scene: Scene) -> Tensor:
        """RGB, with a random variant of each category."""
        if self._variants.stop == 1:
            return self.camera.draw(scene)["rgb"]
        shape = len(scene.spot), len(CATEGORIES)
        variants = torch.randint(self._variants.start, self._variants.stop, shape, generator=self.generator)
        return self.camera.draw(scene, sprites_of(variants))["rgb"]

    def slot_centres(self) -> Tensor:
        """[spots, SLOTS, 2]: where each slot of the faced receptacle is, as (x, y) in shares of the frame."""
        boxes = _of_faced(self.camera.draw(_full_scenes(), boxes=True)["boxes"])
        return (boxes[..., 1:3] + boxes[..., 3:]) / 2

    def slot_squares(self) -> Tensor:
        """[spots, SLOTS + 1, 3]: the (x, y, side) of each slot's sprite and then the hand's, or zeros for none."""
        boxes = self.camera.whole_boxes(_full_scenes())
        corners = torch.cat([_of_faced(boxes) * (_FACED >= 0)[:, None, None], boxes[:, -1:]], 1)[..., 1:]
        side = corners[..., 2:3] - corners[..., :1]  # the frame's edge cuts the hand's square short
        return torch.cat([corners[..., :2] + side / 2, side], -1)


def _full_scenes() -> Scene:
    """One for each spot, with every slot and the hand filled, and every door open."""
    spots = torch.arange(len(_REACH))
    slots = torch.ones(len(spots), len(RECEPTACLES), SLOTS, dtype=torch.uint8)
    return Scene(0 * spots, spots, slots, 1 + 0 * spots, torch.ones(len(spots), len(DOORS), dtype=torch.bool))


def _of_faced(boxes: Tensor) -> Tensor:
    return boxes[:, :-1].unflatten(1, (-1, SLOTS))[torch.arange(len(_REACH)), _FACED]


@torch.no_grad()
def score(eyes: RoomEncoder, scenes: LabelledScenes, frames: int) -> dict[str, float]:
    """F1 of the objects named on the faced receptacle, and the accuracy of each other prediction."""
    samples = [scenes.sample(min(500, frames - done)) for done in range(0, frames, 500)]
    outputs = torch.cat([eyes(scenes.frames(scene)) for scene, _ in samples])
    labels = {name: torch.cat([labels[name] for _, labels in samples]) for name in samples[0][1]}
    named, present, spot = outputs[:, OUTPUTS["present"]] > 0.5, labels["present"], labels["spot"]
    chosen = {name: outputs[:, OUTPUTS[name]].argmax(-1) for name in ("held", "spot", "left", "right")}
    on_surface = torch.isin(_FACED[spot], torch.tensor([RECEPTACLES.index(name) for name in SURFACES]))

    def f1(rows: Tensor, axis: int | None = None) -> Tensor:
        return 2 * (named & present)[rows].sum(axis) / (named[rows].sum(axis) + present[rows].sum(axis))

    scores = {
        "f1_surfaces": f1(on_surface),
        "f1_surfaces_with_16_objects": f1(on_surface & (labels["faced"] > 0).all(1)),
        "f1_surfaces_worst_category": f1(on_surface, 0).min(),
        "f1_other_spots": f1(~on_surface),
        "surfaces_wholly_right": (named == present).all(1)[on_surface],
        "held": chosen["held"] == labels["held"],
        "spot": _PLACE[chosen["spot"]] == _PLACE[spot],  # a handle and the receptacle behind it look the same
        "open": ((outputs[:, OUTPUTS["open"]][:, 0] > 0.5) == labels["open"])[_DOOR[spot] >= 0],
        "neighbours_of_surfaces": torch.cat([(chosen[side] == labels[side])[on_surface] for side in ("left", "right")]),
    }
    return {name: round(values.double().mean().item(), 5) for name, values in scores.items()}
