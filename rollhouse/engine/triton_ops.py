"""Operators that run a Triton kernel on CUDA, once it has been seen to agree with their torch form."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pkgutil import resolve_name
from typing import Any, ParamSpec, Protocol, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Arguments = ParamSpec("Arguments")


class Operator(Protocol[Arguments]):
    """A call chooses between the two forms. Each attribute runs one alone."""

    torch_form: Callable[Arguments, list[Tensor]]
    triton_form: Callable[Arguments, list[Tensor]]

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> list[Tensor]: ...


def triton_op(
    launcher: str, results: Callable[..., list[Tensor]], tolerance: float = 0.0
) -> Callable[[Callable[Arguments, list[Tensor]]], Operator[Arguments]]:
    """Make an annotated torch function one operator, which neither `torch.compile` nor a rehearsal looks into.

    `results` takes its arguments, and returns empty tensors like its results. `launcher` is a "module:function" that
    takes those tensors and then the arguments, all contiguous, and fills the former. It is imported on first use, and
    runs on CUDA, or anywhere under TRITON_INTERPRET=1. The first call with each set of shapes runs both forms. If the
    kernel fails, or a float differs by more than `tolerance` times the largest of its tensor, it is dropped for good.
    """

    def decorate(torch_form: Callable[..., list[Tensor]]) -> Operator[Arguments]:
        name, checked, dropped = torch_form.__name__.strip("_"), set[Hashable](), False

        def in_torch(*args: Any) -> list[Tensor]:
            return [result.contiguous() for result in torch_form(*args)]

        def in_triton(*args: Any) -> list[Tensor]:
            made = results(*args)
            with torch.cuda.device_of(made[0]):
                resolve_name(launcher)(made, *map(_contiguous, args))
            return made

        @wraps(torch_form)
        def run(*args: Any) -> list[Tensor]:
            nonlocal dropped
            first = next(arg for arg in args if isinstance(arg, Tensor))
            with torch.autocast(first.device.type, enabled=False):
                if dropped or not first.numel() or not (first.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
                    return in_torch(*args)
                if (signature := (first.device, matmul_precision(), *map(_signature, args))) in checked:
                    return in_triton(*args)
                expected = in_torch(*args)
                if not (may_read(first) and all(tensor.isfinite().all() for tensor in expected)):
                    return expected
                try:
                    actual = in_triton(*args)
                    if all(_agree(*pair, tolerance) for pair in zip(actual, expected, strict=True)):
                        checked.add(signature)
                        return actual
                    cause = "its results differ from torch's"
                except Exception as error:  # Triton, its assembler and the C compiler each raise their own kinds
                    cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
                dropped = True
                warnings.warn(f"{name} runs without its Triton kernel, and slower: {cause}", RuntimeWarning, 1)
                return expected

        operator = torch.library.custom_op(f"rollhouse::{name}", run, mutates_args=())
        operator.register_fake(results)
        vars(operator).update(torch_form=torch_form, triton_form=in_triton)
        return cast(Operator[Arguments], operator)

    return decorate


def matmul_precision() -> str:
    """Torch's setting for float32 products on CUDA, as `tl.dot` names it."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def may_read(tensor: Tensor) -> bool:
    """Whether an operator's own code may read this tensor's values: always, unless a CUDA graph is being recorded."""
    return tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())


@contextmanager
def recording_gradients() -> Iterator[None]:
    """Autograd inside an operator's own code, where the dispatcher has switched it off."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluding(keys.AutogradFunctionality, False), excluding(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def allows_operators(parameters: Sequence[Tensor]) -> bool:
    """Whether a network's operators can take these: they know float32, and no derivatives but backward passes."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return all(type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32 for tensor in parameters)


def unflattened(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat`, one after another, with the shapes of `like`."""
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def _contiguous(arg: Any) -> Any:
    if isinstance(arg, list):
        return tuple(map(_contiguous, arg))
    return arg.contiguous() if isinstance(arg, Tensor) else arg


def _signature(arg: Any) -> Hashable:
    if isinstance(arg, list):
        return tuple(map(_signature, arg))
    return (arg.shape, arg.dtype) if isinstance(arg, Tensor) else arg


def _agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if not (tolerance and expected.is_floating_point() and expected.numel()):
        return actual.equal(expected)
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())
