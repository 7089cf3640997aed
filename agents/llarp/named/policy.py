"""`--policy named`: a frozen language model reads the instruction once, and a small network takes the steps."""

from dataclasses import dataclass
from typing import Literal

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rollhouse.agents.llarp.named.controller import Controller
from rollhouse.agents.llarp.named.language import CausalLanguage, EncoderLanguage, Language, NoLanguage
from rollhouse.agents.llarp.named.names import ActionNames
from rollhouse.agents.llarp.named.noise import Noise
from rollhouse.agents.llarp.named.reader import Reader
from rollhouse.agents.llarp.texts import TextPolicy, digest
from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.agents.policies.settings import NetworkConfig, PolicySettings
from rollhouse.engine import random
from rollhouse.engine.agent import Decision
from rollhouse.engine.capture import uncaptured
from rollhouse.engine.config import setting
from rollhouse.engine.env import Step
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Obs, Tensors, where_rows
from rollhouse.errors import InputError
from rollhouse.llm_bridges.pretrained import choose_dtype
from rollhouse.llm_bridges.prompt_states import PromptStates
from rollhouse.llm_bridges.table import decode_rows
from rollhouse.nn.layers import MLP, linear
from rollhouse.nn.observations import ObservationEncoder, join

UNNAMED_ROWS = 8  # hidden rows under a plain head, where the actions have no names
OTHER_BYTES = 256  # of the instruction that stray words come from
_OF_EPISODE = ("seed", "other")


@dataclass(kw_only=True)
class NamedSettings(PolicySettings):
    """`--policy named`."""

    reading: Literal["causal", "encoder", "scratch"] = setting(
        "causal", "What the language model is: causal, or a sentence encoder. scratch uses none."
    )
    prompts: tuple[str, ...] = setting(
        ('A person tells an agent: "{}" The agent should choose the',),
        "Text around the instruction, {}, whose next word would be an action's argument. May be repeated.",
    )
    state_cache: bool = setting(True, "Keep the causal model's states for each instruction on disk, for later runs.")
    stray_words: float = setting(0.0, "The share of training episodes with words of another instruction.", 0, 1)
    hidden_names: float = setting(0.0, "The share of training episodes in which a name is hidden.", 0, 1)
    word_dropout: float = setting(0.0, "The mean share of words whose states are dropped in training.", 0, 1)
    memory_dropout: float = setting(0.0, "In training, the chance of losing a verb's traces or the GRU state.", 0, 1)

    def build(self, config: NetworkConfig, spec: EnvSpec) -> ActorCritic:
        if len(set(config.hidden_sizes)) > 1:
            raise InputError(f"the named policy's hidden_sizes must be equal, not {list(config.hidden_sizes)}")
        space, vision = spec.action_space, config.load_vision_encoder()
        encoder = ObservationEncoder(
            spec.observation_space, config.normalize_observations, vision, hash_words=False, own=config.own_encoder
        )
        if spec.team or not encoder.output_size:
            raise InputError("the named policy is for one agent that observes images or vectors beside its text")
        is_named = isinstance(space, spaces.Discrete) and len(spec.action_names) == space.n
        names = ActionNames.parse(spec.action_names if is_named else [*map(str, range(UNNAMED_ROWS))])
        return NamedPolicy(spec, encoder, self._language(config, names), names, is_named, config.hidden_sizes, self)

    def _language(self, config: NetworkConfig, names: ActionNames) -> Language:
        if self.reading == "scratch":
            return NoLanguage(names.arguments)
        if not config.language_model:
            raise InputError("the named policy needs a language_model, by name or folder")
        if self.reading == "encoder":
            return EncoderLanguage(names.arguments, config.load_language_encoder())
        dtype = choose_dtype(config.dtype, config.device)
        model = PromptStates(config.language_model, self.prompts, dtype, self.state_cache)
        return CausalLanguage(names.arguments, model)


class NamedPolicy(TextPolicy):
    """The memory keeps the `reading` of the instruction whose digest is `read`, so a step has fixed shapes.

    In training an episode also keeps the `seed` of its noise, and the `other` instruction that stray words come from.
    """

    def __init__(
        self,
        spec: EnvSpec,
        encoder: ObservationEncoder,
        language: Language,
        names: ActionNames,
        is_named: bool,
        sizes: tuple[int, ...],
        settings: NamedSettings,
    ) -> None:
        super().__init__(spec, encoder)
        self.language, self.reader = language, Reader(names, language.width, language.scores, sizes[0])
        features = encoder.output_size + (0 if is_named else self.head.feature_size)
        self.controller = Controller(names, features, sizes[0], len(sizes))
        width = self.controller.output_size
        self.actor = None if is_named else linear(width, self.head.input_size, 0.01)
        self.critic = MLP(width, [width], "relu").with_output(1, 1.0)
        self.memory_dropout = settings.memory_dropout
        self.noise = Noise(settings.stray_words, settings.hidden_names, settings.word_dropout, names.kinds.numpy())

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        controller = self.controller
        return controller.initial_memory(rows, device) | {
            "last_action": torch.zeros(rows, self.head.feature_size, device=device),
            "reading": torch.zeros(rows, 1 + controller.shape[0], controller.size, device=device),
            "read": torch.zeros(rows, dtype=torch.int64, device=device),
            "seed": torch.zeros(rows, dtype=torch.int64, device=device),
            "other": torch.zeros(rows, OTHER_BYTES, dtype=torch.uint8, device=device),
        }

    def drop_caches(self, memory: Tensors) -> Tensors:
        return memory | {name: torch.zeros_like(memory[name]) for name in ("read", "reading")}

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        inputs = self.prepare(step.obs, memory)
        if self.training:
            inputs = inputs | self._draw_noise(inputs, key)
            memory = memory | {name: inputs[name] for name in _OF_EPISODE}
        outputs, _, memory = self(inputs, memory)
        return self.choose(outputs, inputs, step, memory, key, greedy)

    def prepare(self, obs: Obs, memory: Tensors) -> Tensors:
        return super().prepare(obs, memory) | {name: memory[name] for name in _OF_EPISODE if name in memory}

    def _draw_noise(self, inputs: Tensors, key: Tensor) -> Tensors:
        """An episode keeps its seed, its other instruction and the verbs that leave no trace."""
        text, verbs = self.texts_of(inputs, key.shape)[0], self.controller.shape[1]
        new = {"seed": random.fold(key, -2), "other": functional.pad(text, (0, OTHER_BYTES - text.shape[1])).roll(1, 0)}
        noise = where_rows(inputs["seed"] == 0, new, inputs)
        noise["forgets"] = random.uniform(random.fold(key, -3), 1)[:, 0] < self.memory_dropout
        if self.actor is None:
            is_traced = random.uniform(noise["seed"], verbs) >= self.memory_dropout
            noise["last_action"] = inputs["last_action"] * is_traced[:, self.controller.cells % verbs]
        return noise

    def forward(self, inputs: Tensors, memory: Tensors, first: Tensor | None = None) -> tuple[Tensor, Tensor, Tensors]:
        features, action = join(self.encoder(inputs)), inputs["last_action"]
        never = action.new_zeros(action.shape[:-1], dtype=torch.bool)
        texts = self.texts_of(inputs, never.shape)
        seeds, forgets = inputs.get("seed", never.long()), inputs.get("forgets", never)  # a dataset has no noise
        given, code = [seeds, inputs.get("other", texts[0]), *texts], digest(texts) + seeds + 1
        if self.actor is not None:
            features, action = join([features, action]), action.new_zeros(*never.shape, UNNAMED_ROWS)
        if first is None:
            reading = memory["reading"].clone()
            uncaptured(self._read_into, reading, code != memory["read"], *given)
            step = (part.unsqueeze(0) for part in (reading, features, action, never, forgets))
            logits, summary, changes = self.controller(memory, *step)
            logits, summary, memory = logits[0], summary[0], memory | changes | {"reading": reading, "read": code}
        else:
            distinct, index = code.flatten().unique(return_inverse=True)
            examples = distinct.scatter(0, index, torch.arange(len(index), device=index.device))
            readings = self._read(*(part.flatten(0, 1)[examples] for part in given))
            reading = readings.index_select(0, index).unflatten(0, first.shape)
            logits, summary, _ = self.controller(memory, reading, features, action, first, forgets)
        return logits if self.actor is None else self.actor(summary), summary, memory

    def _read_into(self, reading: Tensor, unread: Tensor, *given: Tensor) -> None:
        if not unread.is_meta and unread.any():
            reading[unread] = self._read(*(part[unread] for part in given))

    def _read(self, seeds: Tensor, others: Tensor, *texts: Tensor) -> Tensor:
        evidence, noisy = self.language(decode_rows(*texts)), seeds.nonzero()[:, 0].tolist()
        strays = self.language(decode_rows(others[noisy])) if self.noise.stray else [evidence[row] for row in noisy]
        for row, seed, other in zip(noisy, seeds[noisy].tolist(), strays, strict=True):
            evidence[row] = self.noise.apply(evidence[row], other, seed)
        return self.reader(evidence)
