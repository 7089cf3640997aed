"""Small operations on a tensor or a flat dict of tensors."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.execution import current_execution

Tensors = dict[str, Tensor]
Obs = Tensor | Tensors
Tree = TypeVar("Tree", bound=Obs)
# What CPU kernels take.
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


def on_host(tensor: Tensor) -> bool:
    """Whether code may read this tensor's values: to skip work, or to call a CPU kernel.

    False on accelerators, on `meta`, under `torch.compile` and in a rehearsal, where only fixed-shape torch code runs.
    """
    return tensor.is_cpu and not torch.compiler.is_compiling() and not current_execution().rehearse


def tree_map(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Apply `function` to each tensor of `tree`, with the matching entries of `others` as further arguments."""
    if isinstance(tree, dict):
        return cast(Tree, {key: function(leaf, *(other[key] for other in others)) for key, leaf in tree.items()})
    return cast(Tree, function(tree, *others))


def where_rows(rows: Tensor, chosen: Tree, otherwise: Tree) -> Tree:
    """`chosen` in the rows where `rows` `[N]` is true, and `otherwise` elsewhere. Both are `[N, ...]`."""

    def select(a: Tensor, b: Tensor) -> Tensor:
        return torch.where(rows.view(*rows.shape, *[1] * (a.dim() - rows.dim())), a, b)

    return tree_map(select, chosen, otherwise)


def copy_into(targets: Tensors, sources: Tensors) -> None:
    """Overwrite each target with the source of its name, as state in a graph must be."""
    pairs = [(target, sources[name]) for name, target in targets.items() if sources[name] is not target]
    if torch.compiler.is_compiling():  # Inductor fuses plain copies into their producers, and miscompiles a foreach
        for target, new in [(target, new.clone()) for target, new in pairs]:
            target.copy_(new)
        return
    written = {id(target.untyped_storage()) for target, _ in pairs}  # no copy may read what another writes
    pairs = [(target, new.clone() if id(new.untyped_storage()) in written else new) for target, new in pairs]
    # One launch copies all the tensors of one type.
    for dtype in dict.fromkeys(target.dtype for target, _ in pairs):
        alike = [pair for pair in pairs if pair[0].dtype == dtype]
        torch._foreach_copy_([target for target, _ in alike], [source for _, source in alike])


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    """`tensors`, with `prefix` and a dot before each key."""
    return {f"{prefix}.{key}": tensor for key, tensor in tensors.items()}


def section(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`: the entries under `prefix`, without it."""
    start = f"{prefix}."
    return {key.removeprefix(start): tensor for key, tensor in tensors.items() if key.startswith(start)}


def per_env(values: Tensor, env_axes: int = 1) -> Tensor:
    """A reward or cost `[N, (A)]`, or with `env_axes=2` `[T, N, (A)]`, averaged over any agent axis."""
    return values if values.dim() == env_axes else values.mean(-1)
