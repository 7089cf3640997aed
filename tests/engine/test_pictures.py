import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from quirky_envs import Spot

import rollhouse
from rollhouse.engine.pictures import picture
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import InputError
from rollhouse.nn.observations import ObservationEncoder


def camera():
    return Spot((20, 24, 3), 255, "uint8")


def floats(env):
    return wrappers.DtypeObservation(env, np.float32)


def channels_first(env):
    space = spaces.Box(0, 255, (3, 20, 24), np.uint8)
    return wrappers.TransformObservation(env, lambda frame: frame.transpose(2, 0, 1), space)


LAYOUTS = {
    "float": (lambda: floats(camera()), 3),
    "unit": (lambda: wrappers.RescaleObservation(floats(camera()), np.float32(0), np.float32(1)), 3),
    "grey": (lambda: wrappers.GrayscaleObservation(camera()), 1),
    "channels first": (lambda: channels_first(camera()), 3),
    "stacked grey": (lambda: wrappers.FrameStackObservation(floats(wrappers.GrayscaleObservation(camera())), 4), 4),
    "stacked, kept axis": (lambda: wrappers.FrameStackObservation(wrappers.GrayscaleObservation(camera(), True), 4), 4),
    "stacked RGB": (lambda: wrappers.FrameStackObservation(camera(), 8), 24),
    "stacked channels first": (lambda: wrappers.FrameStackObservation(channels_first(camera()), 2), 6),
}


@pytest.mark.parametrize(("build", "channels"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_pixels_of_the_plain_one(build, channels):
    env, plain = build(), torch.tensor(camera().reset(seed=1)[0][..., :1])
    obs, encoder = torch.tensor(env.reset(seed=1)[0])[None, None], ObservationEncoder(env.observation_space, True)
    inputs = encoder.prepare(obs)
    torch.testing.assert_close(inputs["image0"][0, 0].float(), plain.expand(-1, -1, channels).float(), atol=1, rtol=0)
    torch.testing.assert_close(encoder.pictures[""].from_pixels(inputs["image0"].float()), obs)
    assert encoder(inputs)[0].shape == (1, 1, 256)


def test_frames_and_colours_keep_their_order():
    obs = torch.arange(6, dtype=torch.uint8).view(2, 1, 1, 3).expand(2, 16, 16, 3)
    assert picture(spaces.Box(0, 255, obs.shape, np.uint8)).to_pixels(obs)[5, 7].tolist() == [*range(6)]


def test_a_normalised_picture_loses_nothing():
    found = picture(wrappers.NormalizeObservation(camera()).observation_space)
    obs = 30 * torch.randn(2, 20, 24, 3, generator=torch.Generator().manual_seed(0))
    assert found.to_pixels(obs).abs().max() < 4 * 255
    torch.testing.assert_close(found.from_pixels(found.to_pixels(obs)), obs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.inf, (16, 17)),  # Walker2d's observations, stacked
        spaces.Box(0, 5976, (21, 79), np.int16),  # NetHack's glyphs
        spaces.Box(0, np.ones((32, 1), np.float32) * np.arange(1, 33, dtype=np.float32)),
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Box(0, 1, (256,)),
    ],
)
def test_tables_and_small_grids_stay_vectors(space):
    assert picture(space) is None


def test_a_frozen_encoder_gets_each_frame_as_bytes():
    class Mean(torch.nn.Module):
        output_size = 3

        def forward(self, images):
            assert images.dtype == torch.uint8
            return images.float().mean((1, 2))

    encoder = ObservationEncoder(spaces.Box(0, 1, (2, 3, 16, 16)), True, Mean())
    obs = (torch.arange(6) / 5).view(1, 2, 3, 1, 1).expand(-1, -1, -1, 16, 16)
    assert (encoder.output_size, encoder.prepare(obs)["features"].tolist()) == (6, [[0, 51, 102, 153, 204, 255]])


def test_a_float_picture_trains_just_as_its_bytes_do(tmp_path):
    weights = []
    for name, high in (("uint8", 255), ("float32", 1)):
        kwargs = {"workers": 0, "shape": [16, 16, 3], "high": high, "dtype": name}
        settings = {"num_envs": 4, "rollout_steps": 8, "eval_episodes": 0, "progress": False}
        run = rollhouse.train("bc", "quirky_envs:Spot", env_kwargs=kwargs, steps=32, out=tmp_path / name, **settings)
        weights.append(rollhouse.load(run.path).network.state_dict())
    torch.testing.assert_close(*weights)


def test_a_policy_refuses_pixels_in_other_units():
    unit, wide = (EnvSpec(spaces.Box(0, high, (16, 16)), spaces.Discrete(2)) for high in (1, 255))
    with pytest.raises(InputError, match="pixels should be 0 to 1, and is 0 to 255"):
        unit.require_fit(wide, "no fit")


def test_a_spec_of_version_1_keeps_its_reading_through_a_resume():
    env = rollhouse.make(Spot, 1, "cpu", workers=0)
    stored = {key: EnvSpec.of(env).to_json()[key] for key in ("observation", "action")}
    assert picture(EnvSpec.from_json(EnvSpec.of(env).to_json()).observation_space)
    EnvSpec.from_json(stored).pass_reading_to(env)
    again = EnvSpec.from_json(json.loads(json.dumps(EnvSpec.of(env).to_json())))
    assert ObservationEncoder(again.observation_space, True).number_size == 256
    again.require_fit(EnvSpec(gym.spaces.Box(0, 1, (16, 16)), env.action_space), "no fit")
