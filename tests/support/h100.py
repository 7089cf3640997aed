"""A torch.compile back end that checks, without a GPU, that Inductor's kernels compile for an H100.

    h100 = H100()
    torch.compile(function, backend=h100, fullgraph=True, dynamic=False)(*inputs)
    h100.kernels, h100.launches, h100.graphs

Each forward and backward graph is moved to fake CUDA tensors and lowered as a GPU's would be, and Triton compiles every
kernel for the card. What it refuses is raised. The values come from torch's CPU operators: no kernel is run.
"""

import copy
import re
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.fx.node import map_aggregate
from triton.backends.compiler import GPUTarget

CUDA = torch.device("cuda", 0)
TARGET = GPUTarget("cuda", 90, 32)
CARD = SimpleNamespace(
    name="H100", major=9, minor=0, multi_processor_count=132, regs_per_multiprocessor=65536, warp_size=32,
    max_threads_per_multi_processor=2048, max_threads_per_block=1024, total_memory=80 << 30, L2_cache_size=50 << 20,
)  # fmt: skip
LAUNCH = re.compile(r"^ +(?:\w+ = )?(\w+(?=\.run\()|(?:extern_kernels|torch\.ops|aten)\.[\w.]+)", re.M)


@dataclass
class Graph:
    """One lowered graph."""

    name: str  # the traced function's, with " backward" for its gradient
    launches: list[str]  # in one call: generated kernels, matrix products and torch's own operators
    kernels: int  # distinct generated ones
    seconds: float  # of CPU time in this process, for lowering; Triton's assembler runs in another
    code: str  # what Inductor generated


class H100:
    """The back end. It keeps every graph that it has lowered."""

    def __init__(self):
        self.graphs = []

    @property
    def kernels(self):
        return sum(graph.kernels for graph in self.graphs)

    @property
    def launches(self):
        return sum(len(graph.launches) for graph in self.graphs)

    def __call__(self, traced, inputs):
        name = torch._guards.TracingContext.get_traced_code()[0].co_qualname

        def check(module, example_inputs, is_backward=False, is_inference=False, **_):
            start = time.process_time()
            with _a_gpu():
                code, sources = _lower(module, example_inputs, is_backward, is_inference)
                for kernel, source in sources.items():
                    _compile(kernel, source)
            launches = LAUNCH.findall(code[code.index("def call(") :].partition("\ndef ")[0])
            seconds = time.process_time() - start
            self.graphs.append(Graph(name + " backward" * is_backward, launches, len(sources), seconds, code))
            return make_boxed_func(module)

        with (
            config.patch(fx_graph_cache=False, graph_partition=False, compile_threads=1),
            torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
        ):
            return compile_fx.compile_fx(traced, inputs, inner_compile=check)


def lowered(function, *arguments):
    """Call `function` once, compiled whole, and return the back end with its graphs."""
    torch.compiler.reset()
    torch.compile(function, backend=(h100 := H100()), fullgraph=True, dynamic=False)(*arguments)
    return h100


@contextmanager
def _a_gpu():
    """Answer what Inductor asks about the card."""
    properties = DeviceProperties("cuda", 0, CARD.multi_processor_count, 90, 9, 65536, 2048, 1024, 32)
    answers = {
        "torch._inductor.codecache.CacheBase.get_system": {"hash": CARD.name},
        "torch._inductor.runtime.hints.DeviceProperties.create": properties,
        "torch._inductor.scheduler.has_triton": True,
        "torch.cuda.get_device_properties": CARD,
        "torch.cuda.get_device_capability": (CARD.major, CARD.minor),
        "torch.cuda.current_device": 0,
        "torch.utils._triton.triton_hash_with_backend": "",
    }
    with ExitStack() as stack:
        for target, answer in answers.items():
            stack.enter_context(mock.patch(target, lambda *_, answer=answer, **__: answer))
        yield


def _lower(module, inputs, is_backward, is_inference):
    """Inductor's program for this graph on CUDA, and the source of each kernel in it, by name."""
    module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    compile_fx.view_to_reshape(module)
    with torch.no_grad(), V.set_fake_mode(fake := compile_fx.fake_tensor_prop(module, inputs)):
        compile_fx._recursive_record_original_output_strides(module)
        compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)
        with fake:
            inputs = [_moved(value) for value in _with_constants(module, inputs)]
            for node in module.graph.nodes:
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _moved)
                if "val" in node.meta:
                    node.meta["val"] = map_aggregate(node.meta["val"], _moved)
        graph = GraphLowering(module, inputs, fake.shape_env, is_inference=is_inference, is_backward=is_backward)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]), DebugContext():
            graph.run(*inputs)
            code = graph.codegen()[0].value
    return code, dict(re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", code, re.S))


def _with_constants(module, inputs):
    """Turn the graph's constant tensors into inputs, which can be moved, and return all the inputs."""
    inputs = list(inputs)
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(constant := node.meta.get("val"), torch.Tensor):
            with module.graph.inserting_before(next(iter(module.graph.nodes))):
                node.replace_all_uses_with(module.graph.placeholder(f"constant{len(inputs)}"), propagate_meta=True)
            module.graph.erase_node(node)
            inputs.insert(0, constant)
    return inputs


def _moved(value):
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CUDA)
    return CUDA if isinstance(value, torch.device) else value


def _compile(name, source):
    def undecorated(*_, triton_meta, size_hints=None, **__):
        return lambda kernel: (kernel, triton_meta, size_hints or {})

    tuners = ("pointwise", "reduction", "persistent_reduction", "split_scan", "foreach", "user_autotune")
    with (
        mock.patch.multiple(triton_heuristics, **dict.fromkeys(tuners, undecorated)),
        mock.patch.object(triton_helpers, "set_driver_to_gpu"),
    ):
        kernel, meta, sizes = getattr(PyCodeCache.load(source), name)
    # Inductor never picks a block that is larger than its axis.
    names = [argument for argument, kind in meta["signature"].items() if kind == "constexpr"]
    blocks = {name: min(16, sizes.get(name.removesuffix("BLOCK").lower(), 16)) for name in names}
    triton.compile(triton.compiler.ASTSource(kernel, meta["signature"], blocks | meta["constants"]), target=TARGET)
