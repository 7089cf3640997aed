"""What a run's settings mean on a GPU: the device, whether to compile, the precision, and repeatable kernels."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from gymnasium import spaces
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollhouse.engine import distributed
from rollhouse.engine.config import Config
from rollhouse.engine.device import resolve_device
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.execution import Execution, current_execution
from rollhouse.engine.pictures import picture
from rollhouse.engine.spaces import leaves
from rollhouse.errors import InputError

SMALL_POLICY = 50_000  # weights; 64 × 64 layers are far below, and 256 × 256 above
# Compiling takes up to a minute or two, and then runs two to five times as fast as graphs alone. It is repaid by this
# many steps of the batch, or, where pixels or text keep the GPU busy, by this many env steps.
LONG_RUN, LONG_RUN_OF_FRAMES = 50_000, 5_000_000


def training_device(config: Config) -> torch.device:
    """The device that `config` trains on. A rehearsal always takes the CPU."""
    if config.rehearse and config.device not in ("auto", "cpu"):
        raise InputError(f"a rehearsal runs on the CPU, so it takes no device {config.device!r}")
    return resolve_device("cpu" if config.rehearse else config.device)


def belongs_on_cpu(env: BatchedEnv, policy: nn.Module) -> bool:
    """Whether copying each step to a GPU and back would cost more than the policy's arithmetic."""
    small = sum(weights.numel() for weights in policy.parameters()) < SMALL_POLICY
    return small and not env.capturable and not _has_frames_or_text(env)


def execution_for(config: Config, env: BatchedEnv | None = None) -> Execution:
    """Before the `env` is built, nothing is compiled. A rehearsal keeps any back end that its caller has set."""
    compiler = current_execution().compiler if config.rehearse else None
    # Compiled kernels round differently from the eager calls that begin a run, and a resumed one.
    if env is not None and env.device.type == "cuda" and config.compile and not config.deterministic:
        steps = config.steps // env.action_repeat
        long = steps // config.num_envs >= LONG_RUN or (steps >= LONG_RUN_OF_FRAMES and _has_frames_or_text(env))
        compiler = "inductor" if config.inductor == "on" or (config.inductor == "auto" and long) else None
    return Execution(config.compile, compiler, config.rehearse)


@contextmanager
def reproducible(config: Config, device: torch.device) -> Iterator[None]:
    """Torch's generators are put back afterwards. Under `deterministic`, only kernels that repeat their bits run."""
    distributed.require_own_gpu(device)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
            stack.enter_context(_setting(torch.utils.deterministic, "fill_uninitialized_memory", False))
            stack.enter_context(_setting(torch.backends.cudnn, "benchmark", False))
            # Attention's fast path is off while a call is checked, so it would differ from call to call.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        if config.deterministic and device.type == "cuda":
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def generator_of(device: torch.device) -> torch.Generator:
    """The generator that torch draws from on `device`."""
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def learning_precision(config: Config, device: torch.device) -> AbstractContextManager[None]:
    """TF32 for the products of an update. Envs and acting keep float32."""
    if device.type != "cuda" or config.precision == "float32":
        return nullcontext()
    return _setting(torch.backends.cuda.matmul, "allow_tf32", True)


def mixed_precision(config: Config, like: torch.Tensor) -> AbstractContextManager[Any]:
    """bfloat16 for a network's pass, where the run asks for it and is on a GPU or rehearses one."""
    if config.precision != "bfloat16" or not (like.is_cuda or config.rehearse):
        return nullcontext()
    return torch.autocast(like.device.type, torch.bfloat16, cache_enabled=False)  # a graph can't keep the cache


@contextmanager
def _setting(owner: Any, name: str, value: bool) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


def _has_frames_or_text(env: BatchedEnv) -> bool:
    return any(picture(leaf) or isinstance(leaf, spaces.Text) for leaf in leaves(env.observation_space).values())
