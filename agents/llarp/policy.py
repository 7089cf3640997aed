"""LLaRP's policy (Szot et al., 2024): a language model reads the instruction, and then one token per observation."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollhouse.agents.llarp.layers import Readout, SlowLinear
from rollhouse.agents.llarp.texts import TextPolicy, digest
from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.agents.policies.settings import NetworkConfig, PolicySettings
from rollhouse.engine.agent import Decision, Encoder
from rollhouse.engine.capture import loop, uncaptured
from rollhouse.engine.config import setting
from rollhouse.engine.spaces import leaves
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, on_host
from rollhouse.engine.text import text_capacity
from rollhouse.errors import InputError
from rollhouse.llm_bridges.causal import CausalBackbone, Past, Sequences, by_length
from rollhouse.llm_bridges.pretrained import choose_dtype
from rollhouse.llm_bridges.table import decode_rows
from rollhouse.nn.layers import linear
from rollhouse.nn.observations import ObservationEncoder, join
from rollhouse.nn.own import MakeOwn

# The deviation of the adapter's last bias: tokens start near one vector, where the model is nearly linear.
_BIAS_STD = 0.2
_FEATURE_GAIN = 12.0  # features are few and sparse, beside hundreds of standardised activations
_REPEAT_PENALTY, _SAME_OBS_TOLERANCE = 20.0, 0.5  # in logits, and in features
_PREFILLED = 64  # rows at once, which bounds the memory
_CACHES = ("cache", "cached", "prefix_length", "taken")


@dataclass(kw_only=True)
class LLaRPSettings(PolicySettings):
    """`--policy llarp`."""

    needs_language_model = True
    exclusive = ("language_layers", "language_from_scratch", "lora_rank")

    language_layers: int = setting(0, "Keep only this many of the language model's first layers; 0 for all.", low=0)
    language_from_scratch: bool = setting(False, "Start the language model from random weights, and train them all.")
    lora_rank: int = setting(0, "The rank of LoRA in the language model's attention; 0 for none.", low=0)
    adapter_size: int = setting(4096, "The hidden width of the adapter from features to a token.", low=1)
    adapter_scale: float = setting(1.0, "A factor on the adapter's output.", low=0)
    adapter_rate: float = setting(1.0, "The adapter's learning rate, as a multiple of the others'.", low=1e-3)
    skip_connections: bool = setting(False, "The heads also read the features and each layer's attention.")
    context_steps: int = setting(32, "The context length, in steps. A full context starts afresh.", low=1)
    instruction_tokens: int = setting(0, "On CUDA, the cache's room for the text; 0 is one token a byte.", low=0)
    avoid_repeats: bool = setting(False, "Outside training, don't repeat an action on the same observation.")

    def build(self, config: NetworkConfig, spec: EnvSpec) -> ActorCritic:
        dtype, tuning = choose_dtype(config.dtype, config.device), (self.lora_rank, self.language_from_scratch)
        backbone = CausalBackbone(
            config.language_model, self.language_layers, dtype, *tuning, taps=self.skip_connections
        )
        vision = config.load_vision_encoder()
        return LanguageModelPolicy(
            spec, backbone, vision, config.normalize_observations, config.hidden_sizes, self, config.own_encoder
        )


class Windows(NamedTuple):
    """`[T, B]` steps, cut into context windows that are packed end to end."""

    used: Tensor  # which of each env's context slots and steps are in a window
    lengths: Tensor
    texts: list[str]
    rows: Tensor  # `[T, B]`: where each step is among the windows' tokens

    def features(self, memory: Tensors, features: Tensor) -> Tensor:
        return torch.cat([memory["features"], features.transpose(0, 1)], 1)[self.used]


class LanguageModelPolicy(TextPolicy):
    """The context is a window of the episode. A new one opens when it is full, or when the text changes.

    The memory holds a digest of the window's `text`, its `length` and its observations' `features`. The `cache` has
    the keys and values of the text and then of those, so a step has fixed shapes. Between graphs, the rows whose
    `cached` text is another are filled, as are all after the weights change.
    """

    def __init__(
        self,
        spec: EnvSpec,
        backbone: CausalBackbone,
        vision: Encoder | None,
        normalize: bool,
        hidden_sizes: tuple[int, ...],
        settings: LLaRPSettings,
        own: MakeOwn | None = None,
    ) -> None:
        super().__init__(spec, ObservationEncoder(spec.observation_space, normalize, vision, hash_words=False, own=own))
        if spec.team or not self.encoder.output_size:
            raise InputError("the llarp policy is for one agent that observes images or vectors beside its text")
        if settings.avoid_repeats and not isinstance(spec.action_space, spaces.Discrete):
            raise InputError("avoid_repeats is for Discrete actions")
        self.avoid_repeats, self.context_steps = settings.avoid_repeats, settings.context_steps
        texts = [leaf for leaf in leaves(spec.observation_space).values() if isinstance(leaf, spaces.Text)]
        self.instruction_tokens = settings.instruction_tokens or 2 + sum(text_capacity(text) + 1 for text in texts)
        self.backbone, self.adapter_scale = backbone, settings.adapter_scale
        self.adapter = nn.Sequential(
            SlowLinear(self.encoder.output_size, settings.adapter_size, settings.adapter_rate),
            nn.ReLU(),
            SlowLinear(settings.adapter_size, backbone.width, settings.adapter_rate, _BIAS_STD),
        )
        self.trunk, width = nn.Sequential(), backbone.output_sizes[0]
        for size in hidden_sizes:
            self.trunk.extend([nn.Linear(width, size), nn.LayerNorm(size), nn.ReLU()])
            width = size
        if backbone.taps:
            self.trunk[0] = Readout(backbone.output_sizes, self.encoder.output_size, hidden_sizes[0])
        self.actor, self.critic = linear(width, self.head.input_size, 0.01), linear(width, 1, 1.0)

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        memory = {
            "text": torch.zeros(rows, dtype=torch.int64, device=device),
            "length": torch.zeros(rows, dtype=torch.int64, device=device),
            "features": torch.zeros(rows, self.context_steps, self.encoder.output_size, device=device),
        }
        return memory if on_host(memory["text"]) else memory | self._empty_caches(memory, self.instruction_tokens)

    def _empty_caches(self, memory: Tensors, tokens: int) -> Tensors:
        rows = memory["text"]
        caches = {name: torch.zeros_like(rows) for name in ("cached", "prefix_length")}
        if self.avoid_repeats:
            caches["taken"] = memory["features"].new_zeros(len(rows), self.context_steps, self.head.input_size)
        return caches | {"cache": self.backbone.empty_cache(len(rows), tokens + self.context_steps)}

    def forget(self, memory: Tensors, rows: Tensor) -> Tensors:
        return memory | {"length": memory["length"] * ~rows}

    def drop_caches(self, memory: Tensors) -> Tensors:
        self.backbone.clear_cache()
        return {name: tensor for name, tensor in memory.items() if name not in _CACHES}

    def forward(self, inputs: Tensors, memory: Tensors, first: Tensor | None = None) -> tuple[Tensor, Tensor, Tensors]:
        features = join(self.encoder(inputs))
        texts = self.texts_of(inputs, features.shape[:-1])
        if first is None:
            hidden, memory = self._step(features, texts, memory)
        else:
            windows = self.windows_of(texts, memory, first)
            hidden = self._windows(windows.features(memory, features), windows.lengths, windows.texts)[0][windows.rows]
        state = self.read_out(hidden, features)
        if first is None and self.avoid_repeats and not self.training:
            return self.actor(state) - _REPEAT_PENALTY * self._repeats(features, memory), state, memory
        return self.actor(state), state, memory

    def read_out(self, hidden: Tensor, features: Tensor) -> Tensor:
        return self.trunk(join([hidden, _FEATURE_GAIN * features]) if self.backbone.taps else hidden)

    def decide(self, choice: Tensor, memory: Tensors, record: Tensors) -> Decision:
        """Append the step to the window, in place. `forward` doesn't, so computing a value leaves the memory alone."""
        memory = dict(memory)
        if "new_features" in memory:
            rows, length = torch.arange(len(choice), device=choice.device), memory["length"]
            memory["features"][rows, length] = memory.pop("new_features")
            memory["cache"][rows, memory["prefix_length"] + length] = memory.pop("new_cache")
            if "taken" in memory:
                memory["taken"][rows, length] = self.head.features(choice)
            memory["length"] = (memory["length"] + 1) % self.context_steps
        return super().decide(choice, memory, record)

    def _repeats(self, features: Tensor, memory: Tensors) -> Tensor:
        """How often each action has been taken, in this window, on seeing the same."""
        same = (memory["features"] - features.unsqueeze(1)).abs().amax(-1) < _SAME_OBS_TOLERANCE
        return (memory["taken"] * (same & _below(memory["length"], self.context_steps)).unsqueeze(-1)).sum(1)

    def tokens(self, features: Tensor) -> Tensor:
        """The adapter: features `[..., F]` to input embeddings `[..., width]`."""
        return self.adapter(features) * self.adapter_scale

    @loop
    def _step(self, features: Tensor, text_bytes: list[Tensor], memory: Tensors) -> tuple[Tensor, Tensors]:
        """One new token for each env, attending to its row of the cache."""
        text = digest(text_bytes)
        memory = memory | {"text": text, "length": memory["length"] * (text == memory["text"])}
        if "cache" not in memory:
            memory |= self._empty_caches(memory, 0 if on_host(text) else self.instruction_tokens)
        uncaptured(self._prefill, text_bytes, memory)
        cache, end = memory["cache"], memory["prefix_length"] + memory["length"]
        room = int(end.max()) if on_host(end) else cache.shape[1]
        rows = torch.arange(len(end), device=end.device).unsqueeze(1)
        group = Sequences(rows, rows >= 0, [Past(lambda layer: cache[:, :room, layer], _below(end, room))])
        hidden, new_cache = self.backbone(self.tokens(features), end, [group])
        return hidden, memory | {"new_features": features, "new_cache": new_cache}

    @torch.no_grad()
    def _prefill(self, text_bytes: list[Tensor], memory: Tensors) -> None:
        """Fill the rows of the cache that are not their text's."""
        wanted = memory["text"] + 1  # 0 marks an empty row
        if not wanted.is_meta and len(stale := (wanted != memory["cached"]).nonzero()[:, 0]):
            for rows in stale.split(_PREFILLED):
                self._fill(rows, wanted, text_bytes, memory)

    def _fill(self, rows: Tensor, wanted: Tensor, text_bytes: list[Tensor], memory: Tensors) -> None:
        """In place, except that on the host the cache grows to fit."""
        texts = decode_rows(*(text[rows] for text in text_bytes))
        prefixes, lengths = self.backbone.prefixes(texts)
        longest, room = int(lengths.max()), memory["cache"].shape[1] - self.context_steps
        if longest > room and not on_host(rows):
            raise InputError(
                f"a text has {longest} tokens, and the cache has room for {room}; raise instruction_tokens"
            )
        if longest > room:
            more = self.backbone.empty_cache(len(wanted), longest - room)
            memory |= {name: memory[name].clone() for name in ("cached", "prefix_length")}
            memory["cache"] = torch.cat([memory["cache"], more], 1)
        at_layer = prefixes(slice(None)).at_layer
        memory["cache"][rows, :longest] = torch.stack([*map(at_layer, range(self.backbone.layers))], 2)
        memory["cached"][rows], memory["prefix_length"][rows] = wanted[rows], lengths
        if running := memory["length"][rows].nonzero()[:, 0].tolist():
            rows, texts = rows[running], [texts[row] for row in running]
            index, slot = _below(memory["length"][rows], self.context_steps).nonzero().unbind(1)
            steps = self._windows(memory["features"][rows[index], slot], memory["length"][rows], texts)[1]
            memory["cache"][rows[index], lengths[running][index] + slot] = steps

    def windows_of(self, text_bytes: list[Tensor], memory: Tensors, first: Tensor) -> Windows:
        """`[T, B]` steps, cut into windows. One begun in an earlier rollout gets its steps in front, as context."""
        digests = digest(text_bytes)
        opens = first | (digests != torch.cat([memory["text"].unsqueeze(0), digests[:-1]]))
        length, places = memory["length"], []
        for opening in opens:
            places.append(length * ~opening)
            length = (places[-1] + 1) % self.context_steps

        # From here on, each env's line is its context slots followed by its steps.
        slots = torch.arange(self.context_steps, device=first.device).expand(first.shape[1], -1)
        place = torch.cat([slots, torch.stack(places, 1)], 1)
        used = torch.cat([slots < places[0].unsqueeze(1), torch.ones_like(first.T)], 1)
        env, column = (used & (place == 0)).nonzero().unbind(1)
        texts = decode_rows(*(text[(column - self.context_steps).clamp(min=0), env] for text in text_bytes))
        lengths = ((place[used] == 0).cumsum(0) - 1).bincount()
        packed_row = (used.flatten().cumsum(0) - 1).view_as(used)
        return Windows(used, lengths, texts, packed_row[:, self.context_steps :].T)

    def _windows(self, features: Tensor, lengths: Tensor, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Whole windows, packed end to end, in one pass."""
        prefixes, prefix_lengths = self.backbone.prefixes(texts)
        groups = [Sequences(group.rows, group.present, [prefixes(members)]) for members, group in by_length(lengths)]
        shift = (prefix_lengths - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        return self.backbone(self.tokens(features), torch.arange(len(features), device=shift.device) + shift, groups)


def _below(lengths: Tensor, size: int) -> Tensor:
    """`[B, size]`: the first `lengths` `[B]` slots of each row."""
    return torch.arange(size, device=lengths.device) < lengths.unsqueeze(1)
