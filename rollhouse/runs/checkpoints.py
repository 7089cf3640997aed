"""Checkpoints: a folder of safetensors files and a JSON manifest with their checksums, written atomically."""

import hashlib
import itertools
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from rollhouse.atomic_files import PARTIAL, sync_directory, write_durably, writing
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError

FORMAT_VERSION = 1
MANIFEST, POLICY, RAW = "manifest.json", "policy.safetensors", "raw.safetensors"
DAMAGED = "damaged"
# A "step" checkpoint can be resumed, and the one before is kept in case of damage. A "best" one has only the policy.
KEPT = {"step": 2, "best": 1}


@dataclass
class Checkpoint:
    """A policy's weights, and what resuming its training needs."""

    step: int
    seconds: float
    best: list[float] | None  # the best evaluation so far, as the agent ranks it
    spec: dict[str, Any]
    policy: Tensors
    states: list[Tensors]  # optimisers, buffers and envs, for each process
    raw: Tensors = field(default_factory=dict)  # the trained weights, if `policy` is their EMA

    @property
    def digest(self) -> str:
        """The SHA-256 of the policy's weights."""
        return hashlib.sha256(safetensors.torch.save(self.policy)).hexdigest()


class _DamagedError(Exception):
    pass


class Checkpoints:
    """A run's `checkpoints` folder. A `kind` is "step" or "best"."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._damaged: set[Path] = set()

    def folders(self, kind: str) -> list[Path]:
        """Newest first."""
        found = [folder for folder in self.path.glob(f"{kind}-*") if re.fullmatch(rf"{kind}-\d+", folder.name)]
        return sorted(found, key=_step_of, reverse=True)

    def latest_step(self, kind: str) -> int | None:
        return max(map(_step_of, self.folders(kind)), default=None)

    def write(self, kind: str, checkpoint: Checkpoint) -> None:
        folder = self.path / f"{kind}-{checkpoint.step:012d}"
        partial = folder.with_name(folder.name + PARTIAL)
        parts = {POLICY: checkpoint.policy} | {_state_file(i): state for i, state in enumerate(checkpoint.states)}
        if checkpoint.raw and kind == "step":
            parts[RAW] = checkpoint.raw
        with writing(folder):
            for leftover in self.path.glob(f"*{PARTIAL}"):
                shutil.rmtree(leftover)
            try:
                partial.mkdir(parents=True)
                files = {name: _write_tensors(partial / name, tensors) for name, tensors in parts.items()}
                manifest = {"version": FORMAT_VERSION, "files": files, "spec": checkpoint.spec}
                manifest |= {"step": checkpoint.step, "seconds": checkpoint.seconds, "best": checkpoint.best}
                write_durably(partial / MANIFEST, json.dumps(manifest | {"checksum": _checksum(manifest)}).encode())
                sync_directory(partial)
                if folder.exists():
                    _discard(folder)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            sync_directory(self.path)
            self._damaged.discard(folder)
            # Folders from later steps belong to training that was lost and is now being redone.
            whole = [other for other in self.folders(kind) if other not in self._damaged]
            earlier = [other for other in whole if _step_of(other) <= checkpoint.step]
            for old in set(self.folders(kind)) - set(earlier[: KEPT[kind]]):
                _discard(old)

    def read(self, kind: str, with_states: bool = False) -> Checkpoint | None:
        """The newest intact checkpoint of a kind, or None if none was written. Damaged ones are named in a warning."""
        folders, damage = self.folders(kind), []
        for folder in folders:
            try:
                checkpoint = _read(folder, with_states)
            except _DamagedError as error:
                if not os.path.lexists(folder):  # a training process has just replaced it
                    return self.read(kind, with_states)
                self._damaged.add(folder)
                damage.append(f"checkpoint {folder} is damaged ({error})")
                continue
            if damage:
                warnings.warn(f"{'; '.join(damage)}; using {folder.name}", stacklevel=2)
            return checkpoint
        if damage:
            raise InputError(f"{'; '.join(damage)}; no whole one is left")
        return None

    def latest_policy(self) -> Checkpoint:
        """The latest step's policy, from a checkpoint of either kind. It never falls back to an older one."""
        folders, damage = [*self.folders("step"), *self.folders("best")], []
        newest = max(map(_step_of, folders), default=None)
        if newest is None or (newest == 0 and self.folders("step")):
            raise InputError(f"{self.path.parent} has no checkpoint of a trained policy yet")
        for folder in (folder for folder in folders if _step_of(folder) == newest):
            try:
                return _read(folder, with_states=False)
            except _DamagedError as error:
                if not os.path.lexists(folder):  # a training process has just replaced it
                    return self.latest_policy()
                damage.append(f"checkpoint {folder} is damaged ({error})")
        advice = "resume the run, ask for --checkpoint best, or move that folder away to use the one before"
        raise InputError(f"{'; '.join(damage)}; {advice}")

    def set_aside_damaged(self) -> None:
        """Move those that `read` found damaged to `damaged/` in the run, since some of their files may be intact."""
        for folder in self._damaged:
            names = (self.path.parent / DAMAGED / (folder.name + "+" * count) for count in itertools.count())
            with writing(target := next(name for name in names if not name.exists())):
                target.parent.mkdir(exist_ok=True)
                folder.rename(target)
        self._damaged.clear()


def _step_of(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def _state_file(rank: int) -> str:
    return f"state-{rank}.safetensors"


def _discard(folder: Path) -> None:
    # Renamed first, so that a kill in mid-deletion leaves nothing that looks like a checkpoint.
    shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.old{PARTIAL}")))


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _write_tensors(path: Path, tensors: Tensors) -> str:
    """Write without a copy, since a replay buffer may fill most of the memory. Returns the file's SHA-256."""
    own, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        own[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared storage
        storages.add(storage)
    path.open("wb").close()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(own, path)
    except SafetensorError as error:
        raise OSError(str(error).rpartition("I/O error: ")[2]) from None
    path.chmod(mode)  # safetensors writes through a temporary file of mode 0600
    with path.open("rb+") as file:
        os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_tensors(path: Path, digest: str | None) -> Tensors:
    with _reading(path), path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            raise _DamagedError(f"{path.name} is cut short or altered")
        mapped = safetensors.torch.load_file(path)
    # Whoever keeps a mapped tensor keeps the whole file, so only a replay's, which get copied, stay mapped.
    return {name: tensor if ".fields." in name else tensor.clone() for name, tensor in mapped.items()}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise _DamagedError(f"{path.name}: {getattr(error, 'strerror', None) or error}") from None


def _read(folder: Path, with_states: bool) -> Checkpoint:
    try:
        with _reading(folder / MANIFEST):
            manifest = json.loads((folder / MANIFEST).read_bytes())
        intact = manifest.pop("checksum") == _checksum(manifest)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        intact = False
    if not intact:
        raise _DamagedError(f"{MANIFEST} is cut short or altered")
    if manifest["version"] != FORMAT_VERSION:
        raise InputError(f"{folder} has format version {manifest['version']}; upgrade rollhouse to read it")

    def tensors(name: str) -> Tensors:
        return _read_tensors(folder / name, manifest["files"].get(name))

    ranks = range(len(manifest["files"].keys() - {POLICY, RAW}) if with_states else 0)
    states, raw = [tensors(_state_file(rank)) for rank in ranks], tensors(RAW) if RAW in manifest["files"] else {}
    return Checkpoint(
        manifest["step"], manifest["seconds"], manifest["best"], manifest["spec"], tensors(POLICY), states, raw
    )
