import pytest
import torch

from rollhouse.agents.pretrained import eyes_randomisation
from rollhouse.agents.pretrained.eyes import OUTPUTS, WEIGHTS
from rollhouse.agents.pretrained.eyes_data import LabelledScenes, score
from rollhouse.agents.pretrained.eyes_randomisation import RandomLooks, random_light
from rollhouse.agents.pretrained.robust_eyes import load_robust_eyes
from rollhouse.envs.rearrange.scene import variants
from rollhouse.envs.rearrange.scene.apartments import VALIDATION_APARTMENTS
from rollhouse.errors import InputError

APARTMENTS = VALIDATION_APARTMENTS[:2]


@pytest.fixture(scope="module")
def eyes():
    return load_robust_eyes()


def test_it_names_looks_that_it_never_saw(eyes):
    assert score(eyes, LabelledScenes(APARTMENTS, 0, looks="novel"), 200)["f1_surfaces"] > 0.7


def test_it_counts_under_other_light(eyes):
    scenes = LabelledScenes(APARTMENTS, 0)
    scene, labels = scenes.sample(200)
    counts = torch.nn.functional.one_hot(labels["faced"], 34).sum(1)[:, 1:]
    seen = eyes(random_light(scenes.frames(scene), scenes.generator))[:, OUTPUTS["present"]].round()
    assert (seen == counts)[counts > 1].float().mean() > 0.95 and (seen == counts).float().mean() > 0.995


def test_any_batch_size_and_device(eyes):
    frames = torch.zeros(2, 96, 96, 3, dtype=torch.uint8)
    assert eyes(frames).shape == load_robust_eyes().to("meta")(frames.to("meta")).shape == (2, eyes.output_size)
    assert eyes(frames[:0]).shape == (0, eyes.output_size)


def test_the_other_encoders_file_is_refused():
    with pytest.raises(InputError, match="should have"):
        load_robust_eyes(WEIGHTS)


def test_training_never_builds_the_held_out_shape(monkeypatch):
    shapes, build = set(), variants.shape_mesh

    def noted(category, shape):
        shapes.add(shape)
        return build(category, shape)

    monkeypatch.setattr(variants, "shape_mesh", noted)
    monkeypatch.setattr(eyes_randomisation, "_shape_mesh", noted)
    for variant in range(30):
        RandomLooks().mesh("cup", variant)
    assert shapes == {0, 1}
