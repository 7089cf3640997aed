import zlib

import h5py
import minari
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from lamps import LAMP, train_on_lamp

import rollhouse
from rollhouse.api.loading import read_checkpoint
from rollhouse.cli import main
from rollhouse.data import read_dataset
from rollhouse.data.codecs import open_codec
from rollhouse.data.dataset import dataset_path
from rollhouse.data.writer import copy_episodes
from rollhouse.engine.replay import ReplayBuffer
from rollhouse.errors import InputError
from rollhouse.methods.fsar import kernels
from rollhouse.methods.fsar.codec import FSAR
from rollhouse.methods.fsar.network import FSARModel, cumulative, entmax, hardmax

SHAPES = st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 9), st.just(3))
FRAMES = arrays(np.uint8, SHAPES)
PROPERTY = settings(max_examples=40, derandomize=True, deadline=None, database=None)
NO_WORDS = np.empty(0, np.uint16)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    quick = {"frames": 32, "steps": 1024, "num_envs": 16, "codes": 8, "width": 8, "learning_rate": 0.02}
    return rollhouse.fit("fsar", LAMP, out=tmp_path_factory.mktemp("fsar") / "run", progress=False, **quick)


@pytest.fixture(scope="module", params=["zstd", "png", "fsar"])
def codec(request, fitted):
    return open_codec(f"fsar:{fitted.path}" if request.param == "fsar" else request.param)


def test_the_textbook_states():
    states = [16]
    for start, frequency in [(0, 3), (3, 1), (0, 3)]:
        states.append(kernels.pushed(states[-1], start, frequency, 4))
    assert states == [16, 21, 87, 116]
    assert kernels.popped(kernels.popped(kernels.popped(116, 0, 3, 4), 3, 1, 4), 0, 3, 4) == 16


@pytest.mark.parametrize(("stay", "bits"), [(0.9, 0.469), (0.5, 1.0)])
def test_a_chain_costs_its_entropy(stay, bits):
    chain = ((np.random.default_rng(0).random((1, 100_000)) < 0.1).cumsum(1) % 2).astype(np.int32)
    prior = cumulative(torch.tensor([[stay, 1 - stay], [1 - stay, stay], [0.5, 0.5]]).unsqueeze(1).expand(3, 3, 2))
    ranges, back = np.empty((2, chain.size), np.int32), np.empty_like(chain)
    kernels.code_latents(chain, prior.numpy(), *ranges, NO_WORDS)
    kernels.code_latents(back, prior.numpy(), *ranges, words := kernels.write(*ranges))
    assert 16 * len(words) / chain.size == pytest.approx(bits, abs=0.01) and np.array_equal(back, chain)


def test_sthq_gives_the_nearest_code_under_any_seed_and_moves_the_others():
    codebook, vector = torch.tensor([[0.0], [1.0], [3.0]], requires_grad=True), torch.tensor([[0.8]])
    for seed in range(5):
        latent = hardmax(-(vector - codebook.T).square() / 2, torch.tensor(seed)) @ codebook
        assert latent == 1 and torch.autograd.grad((vector - latent).square().sum(), codebook)[0].all()


def test_entmax_deletes_codes_and_the_tables_shrink():
    torch.testing.assert_close(entmax(torch.tensor([2.0, 1, -2])), torch.tensor([0.8307, 0.1693, 0]), atol=1e-4, rtol=0)
    model = FSARModel({"codes": 4, "width": 4, "quantizer": "sthq"}, 1)
    model.encoder.use.data[1] = -9
    model.compile_tables()
    codec, frames = FSAR.of(model), np.random.default_rng(0).integers(0, 256, (1, 8, 8, 1), np.uint8)
    assert codec.tensors["prior"].shape == (4, 4, 4) and np.array_equal(codec.decode(codec.encode(frames)), frames)


def test_fitting_shrinks_real_streams_to_what_the_loss_promises(fitted):
    first, *_, last = fitted.metrics()
    assert last["codec/bits_per_value"] < first["codec/bits_per_value"] / 2
    model = FSARModel(fitted.settings, 3)
    weights = read_checkpoint(fitted).policy
    model.load_state_dict({name.removeprefix("model."): own for name, own in weights.items()})
    model._causal = lambda: model.table_linear / 2**kernels.POINT  # on frames this flat, their rounding shows
    frames = rollhouse.make(LAMP, num_envs=16, device="cpu").reset(seed=0).obs
    losses, streams = model.losses(frames, torch.tensor(0)), open_codec(f"fsar:{fitted.path}").encode(frames.numpy())
    promised, overhead = (losses["pixels"] + losses["latents"]).item() / np.log(2), 8 * 20 / (16 * 16 * 3)
    assert 8 * sum(map(len, streams)) / frames.numel() == pytest.approx(promised + overhead, abs=0.1)


@PROPERTY
@given(FRAMES)
def test_any_frames_come_back_exactly(codec, frames):
    streams = codec.encode(frames)
    reader = FSAR.from_bytes(codec.to_bytes()) if isinstance(codec, FSAR) else codec
    assert np.array_equal(reader.decode(streams), frames) and np.array_equal(reader.decode(streams[-1:]), frames[-1:])


@PROPERTY
@given(FRAMES, st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_a_damaged_stream_is_an_error_and_never_other_pixels(codec, frames, place, bits, cut):
    stream = bytearray(codec.encode(frames)[0])
    place %= len(stream)
    stream[place] ^= bits
    with pytest.raises(InputError, match="damaged"):
        codec.decode([bytes(stream[:place] if cut else stream)])
    # Damage that the outer checksum misses reaches the decoder itself.
    body = bytes(stream[: max(place, 11) if cut else -4])
    try:
        assert 2 <= place < 7 or np.array_equal(
            codec.decode([body + zlib.crc32(body).to_bytes(4, "little")]), frames[:1]
        )
    except InputError as error:
        assert "stream" in str(error)


def test_another_model_and_damaged_tables_are_refused(fitted):
    ours, other = FSAR.load(fitted.path), FSAR.of(FSARModel({"codes": 8, "width": 8, "quantizer": "vq"}, 3))
    with pytest.raises(InputError, match="another model"):
        other.decode(ours.encode(np.full((1, 8, 8, 3), 120, np.uint8)))
    with pytest.raises(InputError, match="holds no frequencies"):
        FSAR(ours.tensors | {"prior": ours.tensors["prior"] * 2})
    with pytest.raises(InputError, match="cannot use the stored fsar model"):
        FSAR.from_bytes(ours.to_bytes()[:-9])
    with pytest.raises(InputError, match="uint8 frames"):
        ours.encode(np.zeros((1, 8, 8, 3)))


def test_datasets_hold_the_same_frames_under_any_codec(fitted, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def frames(name):
        return np.concatenate([episode.obs["rgb"] for episode in read_dataset(name).episodes()])

    record = ["record", "expert", "--env", "toy_envs:Corridor", "--episodes", "3", "--out"]
    assert main([*record, "plain-v0"]) == 0 and main([*record, "zstd-v0", "--codec", "zstd"]) == 0
    assert main(["data", "pack", "zstd-v0", "--out", "fsar-v0", "--codec", f"fsar:{fitted.path}"]) == 0
    copy_episodes(read_dataset("fsar-v0"), range(3), "copy-v0")
    assert main(["data", "pack", "copy-v0", "--out", "back-v0", "--codec", "none"]) == 0
    assert all(np.array_equal(frames(f"{name}-v0"), frames("plain-v0")) for name in ("zstd", "fsar", "copy", "back"))
    for name in ("plain-v0", "back-v0"):
        by_minari = [episode.observations["rgb"] for episode in minari.load_dataset(name)]
        assert np.array_equal(np.concatenate(by_minari), frames("plain-v0"))
    with h5py.File(dataset_path("fsar-v0") / "data" / "main_data.hdf5", "r+") as file:
        file["episode_1/observations/rgb"][99] ^= 1
    with pytest.raises(InputError, match=r"episode 1 .* damaged"):
        frames("fsar-v0")


def test_a_packed_replay_gives_what_a_plain_one_does_and_fits_more(codec):
    plain, packed, restored = (ReplayBuffer(5, torch.device("cpu"), codec=own) for own in (None, codec, codec))
    for step in range(3):
        images = torch.randint(256, (2, 3, 2, 16, 16, 3), generator=torch.Generator().manual_seed(step))
        for buffer in (plain, packed):
            buffer.add({"input.image": images.byte(), "reward": torch.full((2, 3), step)})
    restored.load_state_dict(packed.state_dict())
    torch.testing.assert_close(*(buffer.sample(torch.tensor(1), 6, 2) for buffer in (plain, restored)))
    roomy = ReplayBuffer(5, torch.device("cpu"), 2 * 768, codec)
    roomy.add({"image": torch.full((1, 1, 16, 16, 3), 120, dtype=torch.uint8)})
    assert roomy.capacity == 5


def test_training_is_the_same_with_a_packed_replay(tmp_path):
    plain = train_on_lamp(tmp_path / "a", steps=128, updates=2)
    packed = train_on_lamp(tmp_path / "b", steps=64, updates=2, replay_codec="zstd")
    rollhouse.resume(packed, 128, progress=False)
    torch.testing.assert_close(*(rollhouse.load(run).network.state_dict() for run in (plain, packed)), rtol=0, atol=0)
