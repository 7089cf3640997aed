"""Write a Minari dataset without loss. It is built in a hidden folder and appears atomically."""

import copy
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from filelock import FileLock, Timeout
from gymnasium import spaces

from rollhouse.credentials import redacted
from rollhouse.data.codecs.frames import Frames
from rollhouse.data.dataset import METADATA_KEY, METADATA_VERSION, Dataset, dataset_path
from rollhouse.data.storage import Storage, image_paths, map_leaves
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.joined_actions import join_actions
from rollhouse.engine.spaces import ROOT, Arrays, Codec, Space, is_image, layout, leaves, original
from rollhouse.engine.text import Utf8Text
from rollhouse.errors import InputError, RollhouseError
from rollhouse.runs.progress import counted
from rollhouse.runs.trust import remember

# Minari rewrites its metadata at every write, so episodes are gathered first.
_FLUSH_BYTES = 128 * 2**20
# An upper estimate of an array's size on disk: wider floats and partly filled chunks, and an index.
_GROWTH, _BYTES_PER_ARRAY = 4, 8192
_EPISODES = "main_data.hdf5"


class DatasetWriter:
    """Takes episodes in the engine's layout. Get one from `new_dataset`."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        self._observations, self._actions = Codec(storage.observation_space), Codec(join_actions(storage.action_space))
        self._pending: list[Any] = []
        self._pending_bytes = self.episodes = 0

    def add(self, seed: int, options: dict[str, Any] | None, obs: Arrays, infos: Arrays, taken: Arrays) -> None:
        """`obs` and `infos` have T + 1 rows. `taken` has T `actions`, `rewards`, `terminations` and `truncations`."""
        from minari.data_collector import EpisodeBuffer

        observations = map_leaves(_text_as_list, self._observations.decode(obs), self._observations.space)
        fields = taken | {"actions": self._actions.decode({ROOT: taken["actions"]})}
        self._pending.append(EpisodeBuffer(None, seed, options, observations, infos=infos, **fields))
        self.episodes += 1
        arrays = [*obs.values(), *infos.values(), *taken.values()]
        self._pending_bytes += sum(_GROWTH * array.nbytes + _BYTES_PER_ARRAY for array in arrays)
        if self._pending_bytes >= _FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        with _writing():
            _require_disk_space(self._storage.data_path, self._pending_bytes)
            self._storage.update_episodes(self._pending)
        self._pending, self._pending_bytes = [], 0


def free_dataset_path(dataset_id: str) -> Path:
    """Where a new dataset of this id would go. Raises `InputError` if the place is taken."""
    path = dataset_path(dataset_id)
    if os.path.lexists(path):
        raise InputError(f"the dataset {dataset_id!r} already exists, at {path}; choose another name or version")
    if any((path.parents[level] / "data" / "metadata.json").exists() for level in range(dataset_id.count("/"))):
        raise InputError(f"the namespace of {dataset_id!r} is itself a dataset")
    return path


@contextmanager
def new_dataset(
    dataset_id: str, env: BatchedEnv, env_id: str, env_kwargs: Mapping[str, Any], algorithm: str, codec: str = "none"
) -> Iterator[DatasetWriter]:
    """A writer for episodes of `env`. The dataset appears when the block ends without an error."""
    path = free_dataset_path(dataset_id)
    _check_storable(env)
    frame_storage, paths = Storage.named(codec), image_paths(env.observation_space)
    for leaf in leaves(env.observation_space).values():
        if frame_storage.codec and is_image(leaf):  # so that it refuses before the episodes are run
            frame_storage.codec.encode(np.zeros((1, *layout(leaf).shape), np.uint8))
    import minari
    from minari.dataset.minari_storage import MinariStorage

    utf8_keys = [key for key, leaf in leaves(env.observation_space).items() if isinstance(leaf, Utf8Text)]
    env_kwargs, algorithm = redacted({"env_kwargs": dict(env_kwargs), "policy": algorithm}).values()
    ours = {"version": METADATA_VERSION, "env_id": env_id, "env_kwargs": dict(env_kwargs), "utf8_keys": utf8_keys}
    metadata = {"dataset_id": dataset_id, "minari_version": minari.__version__, "algorithm_name": algorithm}
    with _staging(dataset_id, path.parents[dataset_id.count("/")]) as staging:
        with _writing():
            spec = _gymnasium_spec(env, env_id, env_kwargs)
            storage = MinariStorage.new(
                staging / "data", env.observation_space, original(env.action_space), spec, jpeg_encoding=False
            )
            storage.update_metadata(metadata | {METADATA_KEY: ours})
        writer = DatasetWriter(storage)
        yield writer
        writer.flush()
        with _writing():
            if paths and codec != "none":
                plain = (staging / "data").rename(staging / "plain")
                _copy(plain, staging / "data", range(writer.episodes), {}, paths, Storage(), frame_storage)
                shutil.rmtree(plain)
            _publish(staging, dataset_id)
    remember({"env_kwargs": env_kwargs})


class FrameTransform(NamedTuple):
    """A change to one image of each observation."""

    path: str  # one of `image_paths`
    space: Space  # of the whole observation, afterwards
    change: Callable[[Frames], Frames]


def copy_episodes(
    source: Dataset,
    indices: Sequence[int],
    dataset_id: str,
    codec: str | None = None,
    transform: FrameTransform | None = None,
) -> None:
    """A new dataset of these episodes, with the metadata of `source`. Without a `codec`, each is as it was stored."""
    path, old = free_dataset_path(dataset_id), dataset_path(source.dataset_id) / "data"
    if not (old / _EPISODES).is_file():
        raise InputError(f"only datasets in Minari's hdf5 format can be copied, and {source.dataset_id} is not one")
    storage = source.frame_storage if codec is None else Storage.named(codec)
    paths = [] if codec is None else image_paths(source.observation_space)
    changes: dict[str, Any] = {"dataset_id": dataset_id}
    if transform:
        from minari.serialization import serialize_space

        paths, changes["observation_space"] = image_paths(transform.space), serialize_space(transform.space)
    if codec is not None and not paths:
        raise InputError(f"a codec stores images, and {source.dataset_id} has none")
    with _staging(dataset_id, path.parents[dataset_id.count("/")]) as staging, _writing():
        _copy(old, staging / "data", indices, changes, paths, source.frame_storage, storage, transform)
        _publish(staging, dataset_id)


def _copy(
    old: Path,
    new: Path,
    indices: Sequence[int],
    changes: dict[str, Any],
    paths: list[str],
    was: Storage,
    now: Storage,
    transform: FrameTransform | None = None,
) -> None:
    """From one `data` folder to a new one. The frames at `paths` are stored anew."""
    import h5py

    metadata = json.loads((old / "metadata.json").read_text())
    if paths and metadata.get("jpeg_encoding"):
        raise InputError("its frames are stored as JPEG, which no lossless codec makes smaller")
    new.mkdir()
    _require_disk_space(new, (old / _EPISODES).stat().st_size * len(indices) // max(1, metadata["total_episodes"]))

    def copy_group(given: Any, copied: Any, prefix: str) -> None:
        copied.attrs.update(given.attrs)
        for name, part in given.items():
            if prefix + name in paths:
                frames = was.frames(part[()])
                if transform and prefix + name == transform.path:
                    frames = transform.change(frames)
                if was.name != "none" or transform:  # the copy may be the larger
                    _require_disk_space(new, frames.nbytes)
                now.write(copied, name, frames)
            elif any(path.startswith(f"{prefix}{name}/") for path in paths):
                copy_group(part, copied.create_group(name), f"{prefix}{name}/")
            else:
                given.copy(name, copied)

    with h5py.File(old / _EPISODES) as given, h5py.File(new / _EPISODES, "w", track_order=True) as copied:
        for number, index in enumerate(counted(indices, "episodes")):
            copy_group(given[f"episode_{index}"], episode := copied.create_group(f"episode_{number}"), "")
            episode.attrs["id"] = number
        steps = sum(len(episode["rewards"]) for episode in copied.values())
    now.save_model(new)
    if paths:
        changes = changes | {
            METADATA_KEY: {"version": METADATA_VERSION, **metadata.get(METADATA_KEY, {}), "codec": now.name}
        }
    size = round((new / _EPISODES).stat().st_size / 1e6, 1)
    totals = {"total_episodes": len(indices), "total_steps": steps, "dataset_size": size}
    (new / "metadata.json").write_text(json.dumps(_without_credentials(metadata | changes | totals)))


def _without_credentials(metadata: dict[str, Any]) -> dict[str, Any]:
    """A dataset from elsewhere may hold some, and its copy must not."""
    if spec := json.loads(metadata.get("env_spec") or "{}"):
        spec["kwargs"] = redacted({"env_kwargs": spec.get("kwargs")})["env_kwargs"]
        metadata = metadata | {"env_spec": json.dumps(spec)}
    return metadata | ({METADATA_KEY: redacted(metadata[METADATA_KEY])} if METADATA_KEY in metadata else {})


@contextmanager
def _staging(dataset_id: str, root: Path) -> Iterator[Path]:
    """A hidden folder of this id's own, which Minari does not list. What a killed writer left there is removed."""
    folder = root / f".partial-{hashlib.sha256(dataset_id.encode()).hexdigest()[:16]}"
    lock = FileLock(folder.with_suffix(".lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another process is recording the dataset {dataset_id!r}") from None
    except OSError as error:
        raise InputError(f"cannot write to {root}: {error.strerror}") from None
    try:
        shutil.rmtree(folder, ignore_errors=True)
        with _writing():
            folder.mkdir()
        yield folder
        with suppress(OSError):  # safe now that the dataset exists, since no later writer can publish
            os.unlink(lock.lock_file)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def _publish(staging: Path, dataset_id: str) -> None:
    from minari.namespace import NAMESPACE_METADATA_FILENAME

    path = free_dataset_path(dataset_id)
    for file in (staging / "data").iterdir():
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    for namespace in path.parents[: dataset_id.count("/")]:
        if not (namespace / NAMESPACE_METADATA_FILENAME).exists():
            (namespace / NAMESPACE_METADATA_FILENAME).write_text("{}")
    staging.rename(path)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except RollhouseError:
        raise
    except (OSError, RuntimeError, ValueError) as error:  # h5py raises all three
        raise RollhouseError(f"cannot write the dataset, so none was made: {error}") from None


def _require_disk_space(folder: Path, size: int) -> None:
    """Raise `OSError` unless the data can grow by `size`. HDF5 ignores a failed write, and then crashes."""
    written = sum(file.stat().st_size for file in folder.iterdir())
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.seek(written)  # so that a limit on file size shows too
        for _ in range(size // 2**20 + 1):
            probe.write(bytes(2**20))


def _check_storable(env: BatchedEnv) -> None:
    def check_keys(space: Space) -> None:
        for name in space.keys() if isinstance(space, spaces.Dict) else ():
            if not isinstance(name, str) or "/" in name or name in ("", "."):
                raise InputError(f"Minari cannot store the observation key {name!r}")
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for part in space.values() if isinstance(space, spaces.Dict) else space:
                check_keys(part)

    if env.team is not None:
        raise InputError("a Minari dataset holds episodes of one agent, and this env has a team")
    check_keys(env.observation_space)


def _gymnasium_spec(
    env: BatchedEnv, env_id: str, env_kwargs: Mapping[str, Any]
) -> gym.envs.registration.EnvSpec | None:
    """What Minari's `recover_environment` makes, where `gym.make` can give the env that was recorded."""
    registered = gym.registry.get(env_id.rpartition(":")[2])
    if registered is None or not isinstance(registered.entry_point, str) or env.unwrapped is not env:
        return None
    spec = copy.deepcopy(registered)
    spec.kwargs |= {name: value for name, value in env_kwargs.items() if name not in ("workers", "step_timeout")}
    spec.max_episode_steps = spec.kwargs.pop("max_episode_steps", spec.max_episode_steps)
    return spec


def _text_as_list(values: Any, space: Space) -> Any:
    """Minari takes any tuple for the parts of a Tuple space, so a batch of texts must be a list."""
    return list(values) if isinstance(space, spaces.Text) else values
