"""Decoding with an encoder-decoder. Prompts are bucketed by length, and finished rows leave the batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollhouse.llm_bridges.backends.sampling import Choose, Tokens, likeliest

TOKENS_PER_PASS = 1024


def within_budget(prompts: Sequence[Tokens], max_rows: float, max_tokens: float) -> Iterator[list[int]]:
    """The prompts' indices from shortest to longest, in batches that fit both limits once padded, or singly."""
    batch: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        if batch and (len(batch) == max_rows or (len(batch) + 1) * len(prompts[index]) > max_tokens):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class EncoderDecoder:
    """Batched decoding for a transformers encoder-decoder model, such as T5."""

    def __init__(self, model: Any) -> None:
        self._model = model
        settings = model.generation_config
        starts = (settings.decoder_start_token_id, settings.bos_token_id, settings.pad_token_id)
        self._start = next(token for token in starts if token is not None)

    @torch.inference_mode()
    def first_logits(self, prompts: Sequence[Tokens]) -> Tensor:
        """`[B, vocabulary]`: the logits of each reply's first token."""
        return self._advance(*self._encode(prompts), use_cache=False).logits[:, -1]

    @torch.inference_mode()
    def decode(
        self, prompts: Sequence[Tokens], is_finished: Callable[[Tokens], bool], choose: Choose = likeliest
    ) -> Iterator[tuple[int, Tokens]]:
        """Each prompt's index and reply, as it finishes and leaves the batch."""
        (encoded, mask, chosen), cache = self._encode(prompts), None
        running: list[tuple[int, Tokens]] = [(index, []) for index in range(len(prompts))]
        while True:
            output = self._advance(encoded, mask, chosen, use_cache=True, cache=cache)
            chosen, cache = choose(output.logits[:, -1], running), output.cache
            for (_, tokens), token in zip(running, chosen.tolist(), strict=True):
                tokens.append(token)
            finished = [is_finished(tokens) for _, tokens in running]
            yield from (row for row, done in zip(running, finished, strict=True) if done)
            if all(finished):
                return
            if any(finished):
                going = [row for row, done in enumerate(finished) if not done]
                running = [running[row] for row in going]
                encoded, mask, chosen = encoded[going], mask[going], chosen[going]
                cache.batch_select_indices(torch.tensor(going, device=chosen.device))

    def _encode(self, prompts: Sequence[Tokens]) -> tuple[Tensor, Tensor, Tensor]:
        """The encoder's states, their attention mask, and the decoder's first input."""
        tokens = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1).to(self._model.device)
        mask, encoded = (tokens >= 0).long(), None
        for rows in within_budget(prompts, math.inf, TOKENS_PER_PASS):
            part = rows, slice(len(prompts[rows[-1]]))
            states = self._model.get_encoder()(input_ids=tokens[part].clamp(min=0), attention_mask=mask[part])[0]
            encoded = states.new_zeros(*tokens.shape, states.shape[-1]) if encoded is None else encoded
            encoded[part] = states
        assert encoded is not None
        return encoded, mask, torch.full_like(tokens[:, 0], self._start)

    def _advance(self, encoded: Tensor, mask: Tensor, tokens: Tensor, **caching: Any) -> Any:
        return self._model(
            encoder_outputs=(encoded,), attention_mask=mask, decoder_input_ids=tokens[:, None], **caching
        )
