import json
import subprocess
import sys

import checkout
import pytest
import torch
from safetensors.torch import save_file

from rollhouse.agents.pretrained.eyes import OUTPUTS, WEIGHTS, Eyes, load_eyes
from rollhouse.agents.pretrained.eyes_data import LabelledScenes, score
from rollhouse.envs.rearrange.scene.apartments import TEST_APARTMENTS
from rollhouse.errors import InputError


@pytest.fixture(scope="module")
def eyes():
    return load_eyes()


@pytest.fixture(scope="module")
def scenes():
    return LabelledScenes(TEST_APARTMENTS[:8], seed=1)


@pytest.fixture(scope="module")
def frames(scenes):
    return scenes.camera.draw(scenes.sample(200)[0])["rgb"]


def test_the_shipped_weights_see_in_unseen_apartments(eyes, scenes):
    """A change to the camera's looks that blinds the encoder fails here: run scripts/pretrain_eyes.py again."""
    scores = score(eyes, scenes, 4000)
    assert min(scores["f1_surfaces"], scores["held"], scores["spot"]) >= 0.998
    assert min(scores.values()) >= 0.98, scores


def test_an_untrained_encoder_scores_badly(scenes):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert score(Eyes(), scenes, 500)["f1_surfaces"] < 0.5


def test_larger_frames_are_read_too(eyes):
    assert score(eyes, LabelledScenes(TEST_APARTMENTS[:1], seed=1, resolution=224), 300)["f1_surfaces"] >= 0.97


def test_outputs_are_frozen_probabilities(eyes, frames):
    outputs = eyes(frames)
    assert outputs.shape == (len(frames), eyes.output_size) and not outputs.requires_grad
    assert outputs.min() >= 0 and outputs.max() <= 1
    for name in ("held", "spot", "left", "right"):
        torch.testing.assert_close(outputs[:, OUTPUTS[name]].sum(1), torch.ones(len(frames)))
    torch.testing.assert_close(eyes(frames[5:6]), outputs[5:6], atol=1e-3, rtol=1e-3)
    assert eyes(frames[:0]).shape == (0, eyes.output_size)
    assert WEIGHTS.stat().st_size < 2 * 2**20


def test_meta_and_fullgraph(eyes, frames):
    assert load_eyes().to("meta")(frames.to("meta")).shape == (len(frames), eyes.output_size)
    torch.testing.assert_close(torch.compile(eyes, fullgraph=True, backend="aot_eager")(frames), eyes(frames))


def test_loading_leaves_the_global_random_stream_alone():
    before = torch.get_rng_state()
    load_eyes()
    assert torch.equal(torch.get_rng_state(), before)


def test_wrong_frames_and_files_are_refused(eyes, frames, tmp_path):
    for wrong in (frames.long(), frames[0], frames.permute(0, 3, 1, 2)):
        with pytest.raises(InputError, match="the eyes take frames"):
            eyes(wrong)
    (tmp_path / "cut").write_bytes(WEIGHTS.read_bytes()[:5000])
    save_file({"x": torch.zeros(1)}, tmp_path / "later", {"format": "rollhouse-eyes", "version": "2"})
    for name in ("absent", "cut", "later"):
        with pytest.raises(InputError, match=name):
            load_eyes(tmp_path / name)


@pytest.mark.slow
def test_the_script_trains_an_encoder(tmp_path):
    options = ["--steps", "600", "--weights", tmp_path / "eyes", "--out", tmp_path / "scores.json"]
    subprocess.run([sys.executable, checkout.ROOT / "scripts/pretrain_eyes.py", *options], check=True)
    assert json.loads((tmp_path / "scores.json").read_text())["f1_surfaces"] > 0.8
