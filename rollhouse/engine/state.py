"""An agent's attributes as the flat tensors of a checkpoint, and back."""

import json
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollhouse.engine.tensors import Tensors, prefixed, section
from rollhouse.errors import InputError

LAYOUT = "__layout__"  # JSON text: the nesting of a container, and its plain values
_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple, "deque": deque}


def is_part(value: Any) -> bool:
    """Whether `value` has a fixed place in a checkpoint, as tensors, optimisers and modules have."""
    return isinstance(value, Tensor) or (hasattr(value, "state_dict") and not isinstance(value, type))


def holds_state(value: Any, seen: set[int] | None = None) -> bool:
    """Whether tensors or arrays lie anywhere in `value`. Our own helpers keep none that a checkpoint needs."""
    if is_part(value) or isinstance(value, np.ndarray):
        return True
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, _PLAIN) or callable(value) or _is_library(value):
        return False
    seen.add(id(value))
    inner: Iterable[Any] = value if isinstance(value, list | tuple | deque | set) else ()
    if isinstance(value, dict) or hasattr(value, "__dict__"):
        inner = [*inner, *(value if isinstance(value, dict) else vars(value)).values()]
    return any(holds_state(item, seen) for item in inner)


def save(name: str, value: Any) -> Tensors:
    """The entries for one attribute."""
    if isinstance(value, Tensor):
        return {name: value}
    if isinstance(value, torch.optim.Optimizer):
        slots = value.state_dict()["state"].items()
        return {
            f"{name}.{i}.{key}": torch.as_tensor(v) for i, slot in slots for key, v in slot.items() if v is not None
        }
    if is_part(value):
        return prefixed(name, value.state_dict())
    entries: Tensors = {}
    text = json.dumps(_layout(name, value, entries)).encode()
    return entries | {f"{name}.{LAYOUT}": torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def load(name: str, present: Any, state: Tensors, device: torch.device) -> Any:
    """The attribute as `state` has it. Tensors that still fit are filled in place, since others may refer to them."""
    if f"{name}.{LAYOUT}" in state:
        return _filled(name, json.loads(state[f"{name}.{LAYOUT}"].numpy().tobytes()), present, state, device)
    if isinstance(present, torch.optim.Optimizer):
        own = section(name, state)
        slots = {int(index): section(index, own) for index in {key.partition(".")[0] for key in own}}
        present.load_state_dict({"state": slots, "param_groups": present.state_dict()["param_groups"]})
    elif is_part(present) and not isinstance(present, Tensor):
        present.load_state_dict(section(name, state))
    elif isinstance(present, Tensor) and present.shape == state[name].shape:
        present.detach().copy_(state[name])
    elif isinstance(present, Tensor) and present.requires_grad:
        raise ValueError(f"{name} has shape {tuple(present.shape)}, and had {tuple(state[name].shape)}")
    else:  # it was made, or has grown, in training
        return state[name].to(present.device if isinstance(present, Tensor) else device, copy=True)
    return present


def _layout(name: str, value: Any, entries: Tensors) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        entries[name] = torch.from_numpy(np.array(value))
        return {"kind": "array" if isinstance(value, np.ndarray) else "scalar"}
    if is_part(value):
        entries |= save(name, value)
        return {"kind": "part", "host": isinstance(value, Tensor) and value.is_cpu}
    keys = [*value] if isinstance(value, dict) else None
    if type(value) not in _CONTAINERS.values() or not all(isinstance(key, _PLAIN) for key in keys or ()):
        raise InputError(
            f"a checkpoint can't hold the agent's {name.partition('.')[0]}, because of a {type(value).__name__}; "
            "give that state_dict and load_state_dict, or name the attribute in the agent's `transient`"
        )
    items = [_layout(f"{name}.{i}", item, entries) for i, item in enumerate(value if keys is None else value.values())]
    return {"kind": type(value).__name__, "items": items, "keys": keys, "maxlen": getattr(value, "maxlen", None)}


def _filled(name: str, layout: Any, present: Any, state: Tensors, device: torch.device) -> Any:
    if not isinstance(layout, dict):
        return layout
    kind = layout["kind"]
    if kind == "part":
        return load(name, present, state, torch.device("cpu") if layout["host"] else device)
    if kind in ("array", "scalar"):
        array = state[name].numpy().copy()
        return array if kind == "array" else array[()]
    known = present if isinstance(present, dict) else dict(enumerate(present)) if type(present) in (list, tuple) else {}
    keys = layout["keys"] or range(len(layout["items"]))
    items = [
        _filled(f"{name}.{index}", item, known.get(key), state, device)
        for index, (key, item) in enumerate(zip(keys, layout["items"], strict=True))
    ]
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    return deque(items, layout["maxlen"]) if kind == "deque" else _CONTAINERS[kind](items)


def _is_library(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("rollhouse", "gymnasium") or type(value).__name__ == "module"
