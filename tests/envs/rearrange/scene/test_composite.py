"""The CPU kernel against the torch form, and the memory that they draw from and into."""

import numpy as np
import pytest
import torch
from random_scenes import moved_to, random_scenes, rows_of

from rollhouse.envs.rearrange.scene import camera as camera_module
from rollhouse.envs.rearrange.scene.camera import Camera
from rollhouse.envs.rearrange.scene.store import ViewCache, bake_all
from rollhouse.envs.rearrange.scene.views import max_words
from rollhouse.errors import InputError

LAYERS = {"depth": True, "segmentation": True, "boxes": True}


def assert_same(frames, expected):
    assert frames.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(frames[name].cpu(), expected[name], rtol=0, atol=1e-6)


@pytest.mark.parametrize("resolution", [16, 64, 99])
def test_the_kernel_equals_the_torch_form(resolution, monkeypatch):
    camera, scene = Camera([3, 2001], resolution), random_scenes(2, 3, fill=0.7)
    by_kernel, colour_only = camera.draw(scene, **LAYERS), camera.draw(scene)
    monkeypatch.setattr(camera_module, "on_host", lambda tensor: False)
    assert_same(camera.draw(scene, **LAYERS), by_kernel)
    assert_same(camera.draw(scene), colour_only)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_new_camera_compiles_as_one_graph(backend):
    scene = random_scenes(1)
    for seed, layers in enumerate([{}, {}, LAYERS]):
        camera = Camera([seed], 16)
        frames = torch.compile(camera.draw, fullgraph=True, backend=backend)(scene, **layers)
        assert_same(frames, camera.draw(scene, **layers))


def test_meta_bakes_nothing():
    camera = Camera(range(100_000), 224, "meta")
    frames = camera.draw(moved_to(random_scenes(1), "meta"), **LAYERS)
    for name, space in camera.spaces(**LAYERS).items():
        assert frames[name].shape[1:] == space.shape
        assert str(frames[name].dtype) == f"torch.{space.dtype}"


@pytest.mark.gpu
def test_cuda_equals_the_kernel():
    scene = random_scenes(2, 3)
    assert_same(
        Camera([0, 1], 64, "cuda").draw(moved_to(scene, "cuda"), **LAYERS), Camera([0, 1], 64).draw(scene, **LAYERS)
    )


def test_threads_draw_the_same_and_keep_torchs_setting():
    camera, scene, before = Camera([0], 64), random_scenes(1, 7), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = camera.draw(scene, **LAYERS)
        torch.set_num_threads(3)
        assert_same(camera.draw(scene, **LAYERS), alone)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_a_cache_smaller_than_the_batch_draws_the_same(monkeypatch):
    scene = random_scenes(2, 2)
    expected = Camera([0, 1], 32).draw(scene, **LAYERS)
    monkeypatch.setattr(camera_module, "ViewCache", lambda *arguments: ViewCache(*arguments, limit=8 * max_words(32)))
    camera = Camera([0, 1], 32)
    for rows in (slice(None), slice(10, 50), slice(None)):
        assert_same(
            camera.draw(rows_of(scene, rows), **LAYERS), {name: frame[rows] for name, frame in expected.items()}
        )


def test_frames_in_use_are_never_overwritten():
    camera, scenes = Camera([0], 64), [random_scenes(1, 5, seed=seed) for seed in range(6)]
    expected = [camera.draw(scene)["rgb"].numpy().copy() for scene in scenes]
    kept = [camera.draw(scene)["rgb"][7:].numpy()[:, ::2] for scene in scenes]  # only views of views remain
    camera.draw(scenes[0])
    assert all(np.array_equal(view, frames[7:, ::2]) for view, frames in zip(kept, expected, strict=True))


def test_too_many_apartments_for_a_device_are_refused_at_once():
    with pytest.raises(InputError, match="too many"):
        bake_all(range(10_000), 224)
