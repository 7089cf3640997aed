"""A record of the tensor operations in one call, which checks that a CUDA graph could hold them.

On the CPU it also stands in for that graph: a replay runs the operations again with no Python of the function's, so
it freezes every number, branch and rebinding just as a graph does.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_HOST_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_UPLOADS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm", "zeros"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {"_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "nonzero", "masked_select", "equal"}
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_TORCH = os.path.dirname(torch.__file__) + os.sep


class _View(NamedTuple):
    """A tensor, as a window on the memory `slot`. Slots from 0 are made in the call, and negative ones outlive it."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class _Operation(NamedTuple):
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    made: list[int | None]  # the slot of each result that has new memory
    line: str


class Tape:
    """The operations of one call, with the faults that would keep a CUDA graph from capturing them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.faults: list[str] = []  # what a capture would refuse, each with its line
        self.steps: list[_Operation | Callable[[], None]] = []
        self._slots: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._lasting: dict[int, torch.UntypedStorage] = {}
        self._constants: dict[int, Any] = {}
        self._made, self._excused = 0, False
        self._program: list[Callable[[dict[int, Tensor]], None]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Calls(self), _Operations(self):
            yield
        # Memory that is still held, by a result or an attribute, is where a replay must write too.
        self._lasting |= {slot: storage for storage, slot in self._slots.items()}

    def interrupt(self, call: Callable[[], None]) -> None:
        """Run Python here, now and in each replay."""
        self.steps.append(call)
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            call()

    def difference(self, later: "Tape") -> str | None:
        """What differs in a later call, and so would be frozen by a graph."""
        for old, new in zip_longest(self.operations, later.operations):
            if old is None or new is None or old.function != new.function:
                return f"{(new or old).line}: two calls take different branches, and a graph would keep one"
            for before, after in zip_longest(self._signature(old), later._signature(new)):
                if isinstance(before, torch.UntypedStorage) and before is not after:
                    return f"{new.line}: a tensor is replaced between calls; write into it with copy_"
                if before != after and repr(before) != repr(after):  # NaN differs from itself
                    return f"{new.line}: {before} became {after} between calls, and a graph would keep one"
        return None

    @property
    def operations(self) -> list[_Operation]:
        return [step for step in self.steps if isinstance(step, _Operation)]

    @torch.no_grad()
    def replay(self) -> None:
        self._program = self._program or self._assemble()
        memory: dict[int, Tensor] = {}
        for instruction in self._program:
            instruction(memory)

    def _refuse(self, reason: str) -> None:
        if not self._excused:
            self.faults.append(f"{_line()}: {reason}")

    def _check_call(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name in _HOST_READS:
            self._refuse(f"{name} reads a tensor's value on the host")
        elif name in _UPLOADS and not isinstance(args[name == "new_tensor"], Tensor):
            self._refuse(f"{name} copies Python data to the device")
        elif name in _FACTORIES and kwargs.get("device") is None and "out" not in kwargs:
            self._refuse(f"{name} without device= makes its tensor on the host")
        elif name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            scattered = any(isinstance(index, Tensor) and index.dtype != torch.bool for index in indices)
            if any(isinstance(index, list) for index in indices):
                self._refuse("a list as an index is copied to the device")
            elif name == "__setitem__" and scattered and not isinstance(args[2], Tensor):
                self._refuse("a number assigned through a tensor index is copied to the device; use index_fill_")

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function.overloadpacket.__name__
        if name == "lift_fresh":  # how Python and NumPy data become a tensor
            return self._lift(args[0])
        if name in _INDEXING:
            masked = any(index is not None and index.dtype == torch.bool for index in args[1])
            if masked and (name == "index" or self._slots.get(args[2].untyped_storage()) not in self._constants):
                self._refuse("a boolean index has a shape that depends on values; use torch.where")
        elif name in _WAITING or (_WAITING_TAGS & {*function.tags} and kwargs.get("output_size") is None):
            self._refuse(f"{name} waits for the device")
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        described = (
            _mapped(self._describe, args, Tensor),
            {k: _mapped(self._describe, v, Tensor) for k, v in kwargs.items()},
        )
        result = function(*args, **kwargs)
        self.steps.append(_Operation(function, *described, [self._adopt(part) for part in _listed(result)], _line()))
        return result

    def _lift(self, tensor: Tensor) -> Tensor:
        if tensor.dim():
            self._refuse("Python or NumPy data is copied to the device")
        slot = self._slots[tensor.untyped_storage()] = -1 - len(self._lasting)
        self._lasting[slot], self._constants[slot] = tensor.untyped_storage(), tensor.tolist()
        return tensor

    def _describe(self, tensor: Tensor) -> _View:
        storage = tensor.untyped_storage()
        if storage not in self._slots:
            self._slots[storage] = slot = -1 - len(self._lasting)
            self._lasting[slot] = storage
        outer = self._slots[storage] < 0 and self._slots[storage] not in self._constants
        if outer and tensor.device.type != self.device.type and tensor.numel():
            self._refuse("a graph skips work on a tensor that is on the host")
        return _View(
            self._slots[storage], tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        )

    def _adopt(self, result: Any) -> int | None:
        if not isinstance(result, Tensor) or result.untyped_storage() in self._slots:
            return None
        self._slots[result.untyped_storage()] = self._made
        self._made += 1
        return self._made - 1

    def _signature(self, operation: _Operation) -> Iterator[Any]:
        for leaf in _leaves([*operation.args, *operation.kwargs.values()]):
            if not isinstance(leaf, _View):
                yield leaf
                continue
            yield from (f"the shape {leaf.shape}", f"the offset {leaf.offset}")
            yield self._constants.get(leaf.slot, self._lasting[leaf.slot]) if leaf.slot < 0 else "a result"

    def _assemble(self) -> list[Callable[[dict[int, Tensor]], None]]:
        """An instruction for each step. Each frees what no later one reads, so a replay needs no more memory."""
        program, needed = [], set(self._lasting)
        for step in reversed(self.steps):
            if isinstance(step, _Operation):
                views = (leaf for leaf in _leaves([*step.args, *step.kwargs.values()]) if isinstance(leaf, _View))
                used = {view.slot for view in views} | {slot for slot in step.made if slot is not None}
                program.append(self._instruction(step, used - needed))
                needed |= used
            else:
                program.append(lambda _, call=step: call())  # type: ignore[misc]
        return program[::-1]

    def _instruction(self, step: _Operation, last_used: set[int]) -> Callable[[dict[int, Tensor]], None]:
        def fixed(view: _View) -> Tensor | _View:
            return _window(self._lasting[view.slot], view) if view.slot in self._lasting else view

        args, kwargs = _mapped(fixed, step.args, _View), {k: _mapped(fixed, v, _View) for k, v in step.kwargs.items()}

        def run(memory: dict[int, Tensor]) -> None:
            def found(view: _View) -> Tensor:
                base = memory[view.slot]
                if base.dtype != view.dtype:
                    return _window(base.untyped_storage(), view)
                return base.as_strided(view.shape, view.stride, view.offset)

            result = step.function(
                *_mapped(found, args, _View), **{k: _mapped(found, v, _View) for k, v in kwargs.items()}
            )
            for slot, tensor in zip(step.made, _listed(result), strict=True):
                if slot in self._lasting:
                    self._lasting[slot].copy_(tensor.untyped_storage())
                elif slot is not None:
                    memory[slot] = tensor
            for slot in last_used:
                del memory[slot]

        return run


class _Calls(TorchFunctionMode):
    """Sees what never reaches the dispatcher, such as `tolist`."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        self.tape._check_call(name, args, kwargs)
        # Only the CPU's `one_hot` reads its indices, to check their range.
        self.tape._excused = name == "one_hot" and len(args) + len(kwargs) > 1
        return function(*args, **kwargs)


class _Operations(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under a tape, so the compiler need not be imported

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.tape._run(function, args, kwargs or {})


def _line() -> str:
    """Where the code that called torch is."""
    frame: Any = sys._getframe()
    while frame and (frame.f_code.co_filename == __file__ or frame.f_code.co_filename.startswith(_TORCH)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "a backward pass"


def _window(storage: torch.UntypedStorage, view: _View) -> Tensor:
    return torch.empty(0, dtype=view.dtype, device=storage.device).set_(storage, view.offset, view.shape, view.stride)


def _mapped(function: Callable[[Any], Any], value: Any, kind: type) -> Any:
    if isinstance(value, kind):
        return function(value)
    return [_mapped(function, item, kind) for item in value] if type(value) in (list, tuple) else value


def _leaves(values: list[Any]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if type(value) is list else [value]


def _listed(result: Any) -> list[Any]:
    return [leaf for part in result for leaf in _listed(part)] if isinstance(result, list | tuple) else [result]
