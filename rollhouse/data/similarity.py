"""How close test items lie to training items, and pruning by that (Mayilvahanan et al., 2024)."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.errors import InputError

__all__ = ["gap_prune", "nearest", "rank_prune"]

TOLERANCE = 1e-6  # so that rounding never puts an item of the reference inside its own gap
_CELLS = 1 << 22  # similarities held at once


def nearest(queries: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `queries`, its highest cosine with a row of `items`, and that row."""
    values, indices = zip(*(block.max(1) for block in _cosines(queries, items)), strict=True)
    return torch.cat(values), torch.cat(indices)


def gap_prune(pool: Tensor, test: Tensor, reference: Tensor) -> Tensor:
    """The rows of `pool` to keep: those that lie no closer to any test item than the `reference` does."""
    thresholds = nearest(test, reference)[0] + TOLERANCE
    return torch.cat([(block <= thresholds).all(1) for block in _cosines(pool, test)]).nonzero()[:, 0]


def rank_prune(pool: Tensor, test: Tensor, keep: int, drop: str = "near") -> Tensor:
    """The `keep` rows of `pool` that are left when those "near" to the test items go first, or those "far"."""
    if drop not in ("near", "far") or not 0 <= keep <= len(pool):
        raise InputError(f'drop must be "near" or "far", and keep at most {len(pool)}; they are {drop!r} and {keep}')
    return nearest(pool, test)[0].argsort(descending=drop == "far", stable=True)[:keep].sort().values


def unit_rows(vectors: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    vectors = torch.as_tensor(vectors)
    if vectors.dim() != 2 or not vectors.numel() or not vectors.isfinite().all():
        raise InputError(f"embeddings must be finite, as [items, size]; these have shape {tuple(vectors.shape)}")
    return functional.normalize(vectors.to(dtype), dim=1)


def _cosines(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """In blocks of rows. Float32 would round by more than the tolerance."""
    rows, columns = unit_rows(rows, torch.float64), unit_rows(columns, torch.float64)
    if rows.shape[1] != columns.shape[1]:
        raise InputError(f"embeddings of sizes {rows.shape[1]} and {columns.shape[1]} can't be compared")
    return (block @ columns.T for block in rows.split(max(1, _CELLS // len(columns))))
