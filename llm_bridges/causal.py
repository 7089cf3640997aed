"""Any causal transformers model as the backbone of a policy.

Tokens go through the model packed end to end, so its layers spend nothing on padding. Only attention must know which
tokens belong together, so a custom one is registered through transformers' attention interface.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.errors import InputError
from rollhouse.imports import require
from rollhouse.llm_bridges.lora import LoRA
from rollhouse.llm_bridges.pretrained import Frozen, load_config, load_pretrained, load_tokenizer
from rollhouse.llm_bridges.table import TextTable, padded_rows

ATTENTION = "rollhouse_packed"
# The check at loading: the tokens compared, the longest sliding window tested, and the relative error allowed.
CHECKED_TOKENS, MAX_CHECKED_WINDOW = 8, 1024
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.1}


@dataclass
class Past:
    """The KV cache of earlier tokens that each sequence attends to."""

    at_layer: Callable[[int], Tensor]  # keys and values, `[sequences, tokens, 2, heads, head size]`
    present: Tensor  # `[sequences, tokens]`, False for padding


@dataclass
class Sequences:
    """A bucket of sequences of similar length among the packed tokens."""

    rows: Tensor  # `[sequences, longest]`: where each token is in the pack
    present: Tensor
    pasts: list[Past] = field(default_factory=list)


@dataclass
class _Pass:
    groups: list[Sequences]
    stop_after: int | None  # the layer whose keys and values are the last thing wanted
    keys_values: list[Tensor] = field(default_factory=list)
    attended: list[Tensor] = field(default_factory=list)


class _StopPassError(Exception):
    pass


_current: ContextVar[_Pass] = ContextVar("pass")


@contextmanager
def packed_pass(groups: list[Sequences], stop_after: int | None = None) -> Iterator[_Pass]:
    """Wrap a call of a backbone's model. The result collects each layer's keys, values and attention output."""
    previous = _current.set(current := _Pass(groups, stop_after))
    try:
        yield current
    finally:
        _current.reset(previous)


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    current = _current.get()
    layer, own = len(current.keys_values), torch.stack([key[0], value[0]]).permute(2, 0, 1, 3)
    current.keys_values.append(own)
    if layer == current.stop_after:
        raise _StopPassError
    queries = query[0].transpose(0, 1) * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    output = torch.empty_like(queries)
    for group in current.groups:
        count, length = group.rows.shape
        keys, values = torch.cat([*(past.at_layer(layer) for past in group.pasts), _rows(own, group.rows)], 1).unbind(2)
        causal = torch.ones(length, length, dtype=torch.bool, device=own.device).tril().expand(count, -1, -1)
        visible = torch.cat([*(past.present.unsqueeze(1).expand(-1, length, -1) for past in group.pasts), causal], 2)
        if window := options.get("sliding_window"):
            visible = visible & (visible.flip(2).cumsum(2).flip(2) <= window)
        # Query heads that share a key head are taken together.
        shared = _rows(queries, group.rows).unflatten(2, (keys.shape[2], -1))
        scores = torch.einsum("slhgd,skhd->shglk", shared, keys).float()
        if cap := options.get("softcap"):
            scores = (scores / cap).tanh() * cap
        scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
        weights = scores.softmax(-1)
        if (sinks := options.get("s_aux")) is not None:  # a logit for each head, which takes weight and has no value
            weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks.view(keys.shape[2], -1, 1, 1)).sigmoid()
        mixed = torch.einsum("shglk,skhd->slhgd", weights.to(values.dtype), values).flatten(2, 3)
        real = (slice(None), 0) if length == 1 else group.present  # a step has no padding, and must keep its shapes
        output = output.index_put((group.rows[real],), mixed[real])
    current.attended.append(output.flatten(1))
    return output.unsqueeze(0), None


def _rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def keys_values_now(layer: int, rows: Tensor) -> Tensor:
    """The current forward pass's keys and values at these token indices: `[*rows.shape, 2, heads, size]`."""
    return _rows(_current.get().keys_values[layer], rows)


def by_length(lengths: Tensor) -> list[tuple[Tensor, Sequences]]:
    """Bucket packed sequences by their `[sequences]` lengths, in powers of two. Each bucket comes with its indices."""
    starts, size_class = lengths.cumsum(0) - lengths, lengths.clamp(min=4).log2().ceil()
    groups = []
    for value in size_class.unique():
        members = (size_class == value).nonzero()[:, 0]
        spans = list(zip(starts[members].tolist(), lengths[members].tolist(), strict=True))
        groups.append((members, Sequences(*padded_rows(spans, lengths.device))))
    return groups


def require_causal(model: nn.Module, name: str) -> None:
    """Refuse an encoder, even one with a vocabulary head."""
    if not all(getattr(module, "is_causal", True) for module in model.modules()):
        raise InputError(f"{name} is not a causal language model: its attention looks ahead")


class CausalBackbone(nn.Module):
    """The first `layers` layers (0 for all) of a model, without its vocabulary head or its image parts.

    It is frozen, and then absent from `state_dict`, unless `from_scratch` asks for random weights that all learn.
    With `taps`, each layer's attention output, standardised, follows the final hidden state in what it returns.
    """

    def __init__(
        self,
        name: str,
        layers: int = 0,
        dtype: torch.dtype = torch.float32,
        lora_rank: int = 0,
        from_scratch: bool = False,
        taps: bool = False,
    ) -> None:
        super().__init__()
        transformers = require("transformers", "llm")
        transformers.AttentionInterface.register(ATTENTION, _packed_attention)
        whole = load_config(name)
        config = whole.get_text_config()
        generating = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
        if whole.is_encoder_decoder or not any(type(whole) in mapping for mapping in generating):
            raise InputError(f"{name} is not a causal language model")
        if layers > config.num_hidden_layers:
            raise InputError(f"{name} has {config.num_hidden_layers} layers, so it can't be cut to {layers}")
        self.layers = config.num_hidden_layers = layers or config.num_hidden_layers
        if vars(config).get("layer_types"):
            config.layer_types = config.layer_types[: self.layers]
        if from_scratch:
            model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
        else:
            model = load_pretrained("AutoModel", name, config=whole, dtype=dtype)
            model = model if config is whole else model.get_decoder()
        require_causal(model, name)
        if not model._supports_attention_backend:
            raise InputError(f"{name} can't be used: {type(model).__name__} lacks transformers' attention interface")
        self.holder: Any = nn.ModuleDict({"model": model}) if from_scratch else Frozen(model)
        self.lora = LoRA(model, lora_rank) if lora_rank else None
        self.learns, self.taps = from_scratch or bool(lora_rank), taps
        self.tokenizer, self.width = load_tokenizer(name), model.get_input_embeddings().embedding_dim
        self._start = next((i for i in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if i is not None), 0)
        self._table = TextTable(self._read)
        self._verify_packed_attention(name)
        with torch.no_grad():
            outputs, cache = self(*self._embed([""])[:3])
        self._cache_shape, final = cache.shape[1:], getattr(config, "word_embed_proj_dim", config.hidden_size)
        self.output_sizes: list[int] = [final, *[(outputs.shape[1] - final) // self.layers] * (self.layers * taps)]

    @torch.no_grad()
    def _verify_packed_attention(self, name: str) -> None:
        """Switch to the packed attention, and refuse a model whose states then differ from its own forward pass's.

        Two sequences are read as a policy reads them: their starts, and then their ends over the cached starts.
        """
        model = self.holder.model
        window = getattr(model.config, "sliding_window", None) or getattr(model.config, "attention_chunk_size", None)
        start = max(window if window and window <= MAX_CHECKED_WINDOW else 0, 2 * CHECKED_TOKENS)
        table = model.get_input_embeddings()
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(table.num_embeddings, (2, start + CHECKED_TOKENS), generator=generator)
        ids[:, 0] = self._start

        def read(columns: Tensor, pasts: list[Past]) -> tuple[Tensor, Tensor]:
            rows = torch.arange(2 * len(columns)).view(2, -1)
            return self(table(ids[:, columns].flatten()), columns.repeat(2), [Sequences(rows, rows >= 0, pasts)])

        try:
            model.set_attn_implementation("eager")
            expected = model(input_ids=ids, use_cache=False)[0][:, start:].flatten(0, 1).float()
            model.set_attn_implementation(ATTENTION)
            cache = read(torch.arange(start), [])[1].unflatten(0, (2, start))
            if cache.shape[2] != self.layers:
                raise ValueError("not every one of its layers is an attention layer")
            past = Past(lambda layer: cache[:, :, layer], torch.ones(2, start, dtype=torch.bool))
            found = read(torch.arange(start, ids.shape[1]), [past])[0][:, : expected.shape[1]]
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{name} can't be used as a backbone: {str(error).strip().splitlines()[0]}") from None
        if not (mismatch := float((found - expected).norm() / expected.norm())) <= TOLERANCES[model.dtype]:
            raise InputError(
                f"{name} can't be used as a backbone: on packed sequences its states differ by {mismatch:.1%} from "
                "those of its own forward pass"
            )

    def train(self, mode: bool = True) -> "CausalBackbone":
        return self  # no dropout: the policy that learns must be the one that acted

    def clear_cache(self) -> None:
        self._table.clear()

    def empty_cache(self, *shape: int) -> Tensor:
        """A zeroed KV cache, `[*shape, layers, 2, heads, size]`."""
        model = self.holder.model
        return torch.zeros(*shape, *self._cache_shape, dtype=model.dtype, device=model.device)

    def prefixes(self, texts: list[str]) -> tuple[Callable[[Tensor | slice], Past], Tensor]:
        """A function from indices of `texts` to their KV cache; and their lengths in tokens, `[len(texts)]`."""
        if self.learns and torch.is_grad_enabled():
            self.clear_cache()
            distinct = list(dict.fromkeys(texts))
            store, lengths = self._read(distinct)
            spans = dict(zip(distinct, zip(accumulate(lengths, initial=0), lengths, strict=False), strict=True))
            rows, present = padded_rows([spans[text] for text in texts], store.device)
        else:
            store, rows, present = self._table.lookup(texts)
        layers = store.unbind(1)

        def choose(members: Tensor | slice) -> Past:
            longest = int(present[members].sum(1).max())
            return Past(lambda layer: _rows(layers[layer], rows[members, :longest]), present[members, :longest])

        return choose, present.sum(1)

    def forward(
        self, tokens: Tensor, positions: Tensor, groups: list[Sequences], stop_after: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Packed `[n, width]` embeddings to hidden states, and to keys and values `[n, layers, 2, heads, size]`."""
        model, hidden = self.holder.model, tokens
        with packed_pass(groups, stop_after) as current, suppress(_StopPassError):
            embeds = tokens.to(model.dtype).unsqueeze(0)
            hidden = model(inputs_embeds=embeds, position_ids=positions.unsqueeze(0), use_cache=False)[0][0].float()
        if self.taps and stop_after is None:
            hidden = torch.cat([hidden, *(functional.layer_norm(t.float(), t.shape[1:]) for t in current.attended)], 1)
        return hidden, torch.stack(current.keys_values, 1)

    def _embed(self, texts: list[str]) -> tuple[Tensor, Tensor, list[Sequences], list[int]]:
        ids, *rest = self.tokenize(texts)
        return self.holder.model.get_input_embeddings()(ids), *rest  # type: ignore[return-value]

    def tokenize(self, texts: list[str]) -> tuple[Tensor, Tensor, list[Sequences], list[int]]:
        """The ids and the positions of all the texts' tokens, end to end; their groups; and each text's length."""
        model = self.holder.model
        # What a user typed stays text, even where it spells a special token.
        encoded = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True).input_ids
        ids = torch.tensor([token for row in encoded for token in (self._start, *row)], device=model.device)
        lengths = [len(row) + 1 for row in encoded]
        positions = torch.tensor([position for length in lengths for position in range(length)], device=model.device)
        groups = [group for _, group in by_length(torch.tensor(lengths, device=model.device))]
        return ids, positions, groups, lengths

    def _read(self, texts: list[str]) -> tuple[Tensor, list[int]]:
        tokens, positions, groups, lengths = self._embed(texts)
        return self(tokens, positions, groups, stop_after=self.layers - 1)[1], lengths
