"""The text encoder on a GPU, as one operator whose cost depends on the number of words and not on the padding.

Its arguments are `WordHasher`'s `ids` `[T, B, 2W]`, and the weights: the embedding `table`, `positions`, the
convolutions' `taps` `[layers, TAPS, size, size]` and `biases` `[layers, size]`, and `queries` `[slots, size]`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine.triton_ops import may_read, recording_gradients, triton_op, unflattened
from rollhouse.nn.words import embed, trimmed

MOST_SIZE = 128  # of a word's vector, for the kernel's tiles to fit


def read_once(read: Callable[[Tensor], Tensor], texts: Tensor) -> Tensor:
    """`read` over `[T, B, C]` texts, called once on each text for as long as it stays the same."""
    by_env = texts.transpose(0, 1).flatten(0, 1)
    changed = functional.pad((by_env[1:] != by_env[:-1]).any(1), (1, 0), value=True)
    index = (changed.cumsum(0) - 1).view(texts.shape[1], -1).T
    return read(by_env[changed]).index_select(0, index.flatten()).unflatten(0, texts.shape[:2])


def add_positions(words: Tensor, present: Tensor, positions: Tensor) -> Tensor:
    """`[B, W, size]`, with zeros for padding. Words past the last position share it."""
    places = torch.arange(words.shape[1], device=words.device).clamp(max=len(positions) - 1)
    return (words + positions.index_select(0, places)) * present.unsqueeze(-1)


def convolve(words: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
    """`Conv1d` along `[B, W, size]` as one product over shifted copies. cuDNN's backward pass is slow at this size."""
    padded = functional.pad(words, (0, 0, len(taps) // 2, len(taps) // 2))
    shifted = torch.cat([padded[:, tap : tap + words.shape[1]] for tap in range(len(taps))], -1)
    return functional.linear(shifted, taps.transpose(0, 1).flatten(1), bias)


def attend(scores: Tensor, words: Tensor, present: Tensor) -> Tensor:
    """`[B, slots, size]`: the real words, weighted by the softmax of their `scores` `[B, W, slots]`."""
    real = present.unsqueeze(-1)
    return torch.where(real, scores, -1e9).softmax(1).mT @ (words * real)


def _read_rows(weights: Sequence[Tensor], ids: Tensor) -> Tensor:
    table, positions, taps, biases, queries = weights
    words, present = embed(ids, table)
    context = add_positions(words, present, positions)
    for layer in zip(taps, biases, strict=True):
        context = context + convolve(context, *layer).relu() * present.unsqueeze(-1)
    return attend(context @ queries.T, words, present)


def _read_all(weights: Sequence[Tensor], ids: Tensor) -> Tensor:
    return _read_rows(weights, ids.flatten(0, 1)).unflatten(0, ids.shape[:2])


def _empty_slots(ids: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [weights[-1].new_empty(*ids.shape[:2], *weights[-1].shape)]


@triton_op("rollhouse.nn.reading_triton:read", _empty_slots, tolerance=0.03)
def _read_texts(ids: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [read_once(partial(_read_rows, weights), trimmed(ids)) if may_read(ids) else _read_all(weights, ids)]


def _empty_gradient(ids: Tensor, weights: list[Tensor], upstream: Tensor) -> list[Tensor]:
    return [upstream.new_empty(sum(weight.numel() for weight in weights))]


# Under TF32 the two forms put a few ReLUs on different sides of zero, which moves a gradient by some percent.
@triton_op("rollhouse.nn.reading_triton:differentiate", _empty_gradient, tolerance=0.15)
def _differentiate_reading(ids: Tensor, weights: list[Tensor], upstream: Tensor) -> list[Tensor]:
    """The weights' gradients, flattened and joined."""
    with recording_gradients():
        weights = [weight.detach().requires_grad_() for weight in weights]
        gradients = torch.autograd.grad(_read_texts.torch_form(ids, weights), weights, upstream)
    return [torch.cat([gradient.flatten() for gradient in gradients])]


class ReadTexts(torch.autograd.Function):
    """`ReadTexts.apply(ids, *weights, bias)` gives `[T, B, slots, size]`. A text that an env keeps is read once.

    No softmax depends on the queries' `bias`, so its gradient is zero.
    """

    @staticmethod
    def forward(ctx: Any, ids: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(ids, *parameters)
        return _read_texts(ids, [*parameters[:-1]])[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        ids, *weights, bias = ctx.saved_tensors
        if torch.is_grad_enabled():  # this pass is differentiated too (double backward)
            gradients = torch.func.vjp(partial(_read_all, ids=ids), weights)[1](upstream)[0]
        else:
            gradients = unflattened(_differentiate_reading(ids, weights, upstream)[0], weights)
        return None, *gradients, torch.zeros_like(bias)
