"""Memory checks: a size that can't fit is refused, with the amount, before it is allocated."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import nn

from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import as_dict
from rollhouse.errors import InputError, RollhouseError

HOST = torch.device("cpu")
SMALL = 2**26  # taken to fit without asking the system
MANY_ENVS, ENV_COPIES = 2**15, 3  # a step holds the old state, the new one and what it computes on the way
OUTSIDE_ENV = 4096  # a little less than Gymnasium's smallest env takes
_FAILED = re.compile(r"can't allocate memory|out of memory|size calculation overflowed|Overflow when unpacking", re.I)


def free_memory(device: torch.device = HOST) -> int:
    """In bytes. A container's limit counts."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def require_memory(size: int, what: str, device: torch.device = HOST) -> None:
    """Refuse `what`, as in "1,000 envs", unless the `size` bytes that it needs at least are free on `device`."""
    if size > SMALL and device.type != "meta" and size > (free := free_memory(device)):
        raise InputError(f"{what} would take at least {_amount(size)}, and {device} has {_amount(free)} free")


def require_room_for_envs(build: Callable[[int], BatchedEnv], count: int, device: torch.device) -> None:
    """Refuse a batch of `count` native envs that can't fit, judging by what a second env adds to a first."""

    def size(rows: int) -> int:
        with build(rows) as env:
            return sum(part.nbytes for part in (*as_dict(env.reset().obs).values(), *env.state_dict().values()))

    if count > MANY_ENVS and device.type != "meta":
        require_memory(ENV_COPIES * count * (size(2) - size(1)), f"{count:,} envs", device)


@contextmanager
def naming_the_size(what: str, kind: type[RollhouseError] = InputError) -> Iterator[None]:
    """Turn the allocator's failure into an error that says how much `what` asked for."""
    try:
        yield
    except (MemoryError, RuntimeError, TypeError) as error:
        if isinstance(error, RollhouseError) or not (isinstance(error, MemoryError) or _FAILED.search(str(error))):
            raise
        asked = re.search(r"allocate (\d+) bytes", str(error))
        cause = f"one tensor takes {_amount(int(asked[1]))}" if asked else str(error).partition("\n")[0][:200]
        raise kind(f"there is not enough memory for {what}: {cause or 'an allocation failed'}") from None


@contextmanager
def counting_weights(what: str, device: torch.device, copies: int) -> Iterator[None]:
    """Refuse networks if so many `copies` don't fit. A layer is counted before it is initialised, which fills it.

    Loaded models, which stay frozen, are built without values and so don't count.
    """
    total = 0

    def count(module: nn.Module, name: str, weights: nn.Parameter) -> None:
        nonlocal total
        if not (weights.is_meta or name in module._parameters or isinstance(weights, nn.UninitializedParameter)):
            total += weights.nbytes
            require_memory(copies * total, f"training {what}", device)

    with nn.modules.module.register_module_parameter_registration_hook(count), naming_the_size(what):
        yield


def _amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size < 10**18 else f"1e{len(str(size)) - 10} GB"
