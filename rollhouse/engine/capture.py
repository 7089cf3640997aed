"""`captured` runs a function of tensors as a CUDA graph, `fused` compiles a part of it, and `uncaptured` leaves it."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch

from rollhouse.engine.arguments import Buffers, Leaf, as_tensor, flatten, rebuild
from rollhouse.engine.cuda_graph import CudaGraphs, on_side_stream
from rollhouse.engine.execution import Execution, current_execution, executing
from rollhouse.engine.guards import Guards
from rollhouse.engine.tape import Tape
from rollhouse.errors import CaptureError

Function = TypeVar("Function", bound=Callable[..., Any])
MOST_RECORDINGS = 8  # of one function, before it is taken to change for ever
MOST_VARIANTS = 64
# Small batches are bound by launches, so kernels of one shape are merged even where they share no input.
INDUCTOR_OPTIONS = {"aggressive_fusion": True, "score_fusion_memory_threshold": 0}


@dataclass(frozen=True)
class _Call:
    """The outermost captured call that is running its Python."""

    recorder: Tape | CudaGraphs | None = None
    guards: Guards | None = None
    compiler: Any = None


class _Fusing:
    active = False  # in a class, where the compiler can read it


_uncompiled = torch._disable_dynamo  # unlike the public one, it doesn't import the compiler until it is called
_call: ContextVar[_Call | None] = ContextVar("captured call", default=None)


def captured(function: Function, device: torch.device) -> Function:
    """`function`, run on CUDA as a graph after a few eager calls that check it. On a plain CPU, the function itself.

    Positional arguments are data: tensors and numbers, also inside dicts, tuples and dataclasses. Off the host a number
    arrives as a 0-d tensor. Keyword arguments are static: each value gets its own graph. The function must keep its
    shapes, read no tensor's value, write its state in place, and write to no argument. What it returns is valid until
    the next call. Inside another captured function, it is part of that one's graph.
    """
    execution = current_execution()
    return cast(Function, Captured(function, device, execution)) if execution.off_host(device) else function


def fused(function: Function) -> Function:
    """Have Inductor compile `function` inside a graph, in runs that compile. Mark a loop's body, and not the loop."""
    compiled: dict[Any, Callable[..., Any]] = {}

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (running := _call.get()) is None or running.compiler is None:
            return function(*args, **kwargs)
        if running.compiler not in compiled:
            compiled[running.compiler] = torch.compile(function, backend=running.compiler, dynamic=False)
        return compiled[running.compiler](*args, **kwargs)

    return cast(Function, call)


def loop(function: Function) -> Function:
    """Keep a long Python loop out of the `fused` function that calls it, which would take minutes to compile unrolled.

    Its body should be `fused`. The graph then repeats the body's kernels.
    """
    outside = _uncompiled(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (outside if torch.compiler.is_compiling() and _Fusing.active else function)(*args, **kwargs)

    return cast(Function, call)


def uncaptured(function: Callable[..., object], *args: Any) -> None:
    """Call `function` as plain Python, between two graphs, in every replay. It must write its results in place."""
    if torch.compiler.is_compiling():
        _uncaptured_by_compiler(function, *args)
    elif (running := _call.get()) is None:
        function(*args)
    elif running.recorder is None:
        _plainly(function, args)
    else:
        with running.guards.collecting(False) if running.guards else nullcontext():
            running.recorder.interrupt(partial(_plainly, function, args))


_uncaptured_by_compiler = _uncompiled(uncaptured)


def capturing() -> bool:
    """Whether this code runs inside a captured function, or in a caller's own compiled one or graph."""
    if torch.compiler.is_compiling() or _call.get() is not None:
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _plainly(function: Callable[..., object], args: tuple[Any, ...]) -> None:
    with _calling(_Call()), torch.no_grad():
        function(*args)


@contextmanager
def _calling(call: _Call) -> Iterator[None]:
    token = _call.set(call)
    try:
        yield
    finally:
        _call.reset(token)


@dataclass
class _Variant:
    """The function for one layout of its arguments, on its way to a graph."""

    earlier: list[Leaf]  # the arguments of the last plain call
    buffers: Buffers | None = None
    guards: Guards = field(default_factory=Guards)
    tape: Tape | None = None
    checked: bool = False
    warm: bool = False
    graph: Tape | CudaGraphs | None = None
    result: Any = None


class Captured:
    """Every call does the work once. The first is plain, the next two are taped and compared, and later ones replay."""

    def __init__(self, function: Callable[..., Any], device: torch.device, execution: Execution) -> None:
        self.function, self.device, self.execution = function, device, execution
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.variants: dict[Hashable, _Variant] = {}
        self._eager, self._borrows, self._recordings = not execution.graphs, True, 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"variants": {}}  # a copy has other tensors, so it records for itself

    def __call__(self, *args: Any, **static: Hashable) -> Any:
        if capturing():
            return self.function(*args, **static)
        leaves: list[Leaf] = []
        key = flatten(args, leaves), *static.items()
        variant = self.variants.get(key)
        if variant and not self._holds(variant):
            variant = None
        if variant and variant.buffers and not variant.buffers.fill(leaves):
            variant, self._borrows = None, False
        if variant and variant.graph:
            variant.graph.replay()
            return variant.result
        with executing(self.execution), self._stream():
            if variant is None or self._eager:
                self._start(key, leaves)
                with _calling(_Call()):
                    return self.function(*rebuild(args, (as_tensor(leaf, self.device) for leaf in leaves)), **static)
            if variant.buffers is None:
                variant.buffers, variant.earlier = Buffers(leaves, variant.earlier, self.device), []
            call = partial(self.function, *rebuild(args, iter(variant.buffers.tensors)), **static)
            return self._prepare(variant, call) if variant.checked else self._check(variant, call)

    def _holds(self, variant: _Variant) -> bool:
        if (name := variant.guards.changed()) is None:
            return True
        self._recordings += 1
        if self._recordings > MOST_RECORDINGS:
            self._refuse(f"{name} keeps changing; keep it in a tensor that is written in place")
        return False

    def _start(self, key: Hashable, leaves: list[Leaf]) -> None:
        if len(self.variants) == MOST_VARIANTS and key not in self.variants:
            self._refuse("its shapes or its keyword arguments keep changing")
        if not self._eager:
            self.variants[key] = _Variant(leaves if self._borrows else [])

    def _check(self, variant: _Variant, call: Callable[[], Any]) -> Any:
        earlier, tape = variant.tape, Tape(self.device)
        variant.guards.remember()  # the caller may have drawn or appended meanwhile
        with _calling(_Call(tape, variant.guards)), tape.recording(), variant.guards.collecting():
            result = call()
        if fault := tape.faults[0] if tape.faults else earlier and earlier.difference(tape):
            self._refuse(fault)
        elif earlier and (name := variant.guards.changed() or variant.guards.mutated()):
            self._refuse(f"it changes {name}, which a graph would not; keep it in a tensor that is written in place")
        variant.guards.remember()
        variant.tape, variant.checked, variant.result = tape, earlier is not None, result
        variant.warm = self.execution.compiler is None
        if variant.checked and variant.warm and self.execution.rehearse:
            variant.graph = tape
        return result

    def _prepare(self, variant: _Variant, call: Callable[[], Any]) -> Any:
        compiler = self.execution.compiler
        if not variant.warm:  # compiling and autotuning can't happen during a capture
            with _calling(_Call(compiler=compiler)), _compiling(self.execution):
                result, variant.warm = call(), True
            variant.graph = variant.tape if self.execution.rehearse else None
            return result
        graphs, variant.tape = CudaGraphs(self.device), None
        try:
            with _calling(_Call(graphs, compiler=compiler)), _compiling(self.execution), graphs.recording():
                variant.result = call()
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            if compiler is None:
                self._refuse(cause)
            else:
                warnings.warn(f"{self.name} is captured without compiling: {cause}", RuntimeWarning, stacklevel=2)
                self.execution = replace(self.execution, compiler=None)
            with _calling(_Call()):
                return call()
        variant.graph = graphs
        graphs.replay()
        return variant.result

    def _refuse(self, cause: str) -> None:
        message = f"{self.name} can't be captured as a CUDA graph"
        if self.execution.rehearse:
            raise CaptureError(f"{message}: {cause}")
        warnings.warn(f"{message}, and runs eagerly: {cause}", RuntimeWarning, stacklevel=2)
        self._eager, self.variants = True, {}

    def _stream(self) -> AbstractContextManager[None]:
        return on_side_stream(self.device) if self.device.type == "cuda" and not self._eager else nullcontext()


@contextmanager
def _compiling(execution: Execution) -> Iterator[None]:
    if execution.compiler is None:
        yield
        return
    from torch._dynamo import config
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    # One function is compiled anew for each network that a search tries. What fails to compile runs eagerly, which
    # for a backward pass is possible only if it is compiled along with its forward one.
    with (
        config.patch(suppress_errors=not execution.rehearse, recompile_limit=4096, accumulated_recompile_limit=4096),
        autograd_config.patch(force_non_lazy_backward_lowering=True),
        inductor_config.patch(INDUCTOR_OPTIONS),
    ):
        _Fusing.active = True
        try:
            yield
        finally:
            _Fusing.active = False
