"""The process group under `torchrun`. In a single process every function here is the identity."""

import atexit
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rollhouse.engine.capture import uncaptured
from rollhouse.errors import InputError, RollhouseError, TrainingError

Value = TypeVar("Value")
# The first process works alone for as long as labelling or an evaluation takes. A process that dies closes its
# connections, which stops the others at once, so no limit is needed for that.
TIMEOUT = timedelta(days=365)


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's index in the group."""
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    """The number of processes."""
    return dist.get_world_size() if _joined() else 1


def join() -> None:
    """Join the group that `torchrun` set up, if it did, until exit: Gloo for CPU tensors, NCCL for CUDA ones."""
    if _joined() or os.environ.get("WORLD_SIZE", "1") == "1":
        return
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(f"WORLD_SIZE is set without {', '.join(missing)}; start with torchrun, or unset it")
    if (local_rank := int(os.environ.get("LOCAL_RANK", 0))) < torch.cuda.device_count():
        torch.cuda.set_device(local_rank)
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=TIMEOUT)
    atexit.register(_leave)


def require_own_gpu(device: torch.device) -> None:
    """Refuse to put several of a machine's processes on one GPU, which NCCL can't serve."""
    if device.type != "cuda" or world_size() == 1:
        return
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES"), device.index
    places: list[Any] = [None] * world_size()
    with communicating():
        dist.all_gather_object(places, (socket.gethostname(), *gpu))
    if len(set(places)) < len(places):
        raise InputError(
            f"several processes would share a GPU, of the {torch.cuda.device_count()} here; start at most one process "
            "for each, with --device cuda and no index, or use --device cpu"
        )


def _leave() -> None:
    if _joined():
        dist.destroy_process_group()


@contextmanager
def communicating() -> Iterator[None]:
    """Around a collective: turn a lost connection into a `TrainingError`. The process that failed reports the cause."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise TrainingError(f"process {rank()} lost touch with the others, so it stops too ({cause})") from None


def total(tensor: Tensor) -> Tensor:
    """The sum of `tensor` over the processes (an all-reduce)."""
    if world_size() == 1:
        return tensor
    summed = tensor.clone()
    uncaptured(_sum_in_place, summed)
    return summed


def _sum_in_place(tensor: Tensor) -> None:
    with communicating():
        dist.all_reduce(tensor)


def average(tensor: Tensor) -> Tensor:
    """The mean of `tensor` over the processes."""
    return tensor if world_size() == 1 else total(tensor).div_(world_size())


def concatenate(rows: Tensor, counts: Sequence[int]) -> Tensor:
    """Every process's rows, in order, in every process. All must know the `counts`, so that no padding is sent."""
    if world_size() == 1:
        return rows
    joined = rows.new_empty(sum(counts), *rows.shape[1:])
    parts = list(joined.split(list(counts)))
    with communicating():
        if len(set(counts)) == 1:
            dist.all_gather(parts, rows)
        else:
            parts[rank()].copy_(rows)
            for source, part in enumerate(parts):
                if len(part):
                    dist.broadcast(part, source)
    return joined


def largest(*numbers: int) -> list[int]:
    """Each number's maximum over the processes, so that all take the same decision."""
    if world_size() == 1:
        return list(numbers)
    agreed = torch.tensor(numbers)
    with communicating():
        dist.all_reduce(agreed, dist.ReduceOp.MAX)
    return agreed.tolist()


def from_leader(function: Callable[[], Value]) -> Value:
    """Call `function` in the first process alone. All get its result, or raise its `RollhouseError`."""
    if world_size() == 1:
        return function()
    message: list[Any] = [None, None]
    if rank() == 0:
        try:
            message[0] = function()
        except RollhouseError as error:
            message[1] = error
    with communicating():
        dist.broadcast_object_list(message, src=0)
    if message[1] is not None:
        raise message[1]
    return message[0]


def gather(value: Value) -> list[Value]:
    """Every process's value, in the first process. The others get an empty list."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    with communicating():
        dist.gather_object(value, values or None, dst=0)
    return values


def share_from(source: int, tensors: Sequence[Tensor]) -> None:
    """Broadcast these tensors, in place, from the process `source`."""
    if world_size() == 1:
        return
    with communicating():
        for request in [dist.broadcast(tensor.data, source, async_op=True) for tensor in tensors]:
            request.wait()


def share_weights(module: nn.Module) -> None:
    """Broadcast the first process's weights, since one seed rounds differently on different hardware."""
    if world_size() > 1:
        module.load_state_dict(from_leader(lambda: {name: t.cpu() for name, t in module.state_dict().items()}))
