"""Compiles for an H100 the Triton kernels that some code would launch on CUDA, with those launches' arguments."""

from types import SimpleNamespace
from unittest import mock

from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

SHARED_BYTES = 227 * 1024  # the most that one program may have
_DRIVER = SimpleNamespace(
    get_current_device=lambda: "H100",
    get_current_stream=lambda _: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)


class Compiling(TorchDispatchMode):
    """Inside, the operators give their torch form's results, and `kernels` collects what was compiled for them."""

    def __init__(self):
        super().__init__()
        self.kernels = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "rollhouse":
            with (
                mock.patch.object(jit, "driver", SimpleNamespace(active=_DRIVER)),
                mock.patch.object(jit.KernelInterface, "__getitem__", lambda kernel, _: self._compiler(kernel)),
            ):
                OPDEFS[function.name()].triton_form(*args)
        return function(*args, **kwargs or {})

    def _compiler(self, kernel):
        def compile_only(*args, **kwargs):
            compiled = kernel.run(*args, grid=None, warmup=True, **kwargs)
            self.kernels[compiled.hash] = compiled

        return compile_only
