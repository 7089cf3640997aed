"""The policies that `ppo` and `bc` train, and the settings that the two share, so that either continues the other's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import nn

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.agents.policies.compact import CompactPolicy
from rollhouse.agents.policies.graph import GraphPolicy
from rollhouse.agents.policies.transformer import TransformerPolicy
from rollhouse.engine.agent import Agent
from rollhouse.engine.config import Config, setting
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spec import EnvSpec
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import resolve
from rollhouse.llm_bridges.encoders import PretrainedImageEncoder, PretrainedTextEncoder
from rollhouse.llm_bridges.pretrained import choose_dtype
from rollhouse.methods.recat.encoder import TREE_FIELDS, TreeEncoder, TreeSettings
from rollhouse.methods.swap_nas.network import CellEncoder, Design
from rollhouse.nn.normalizer import Normalizer
from rollhouse.nn.optim import FlatAdam
from rollhouse.nn.soap import OPTIMIZERS

PRETRAINED_ENCODERS = {"pretrained:rearrange-eyes": "rollhouse.agents.pretrained.eyes:load_eyes"}


@dataclass(kw_only=True)
class NetworkConfig(TreeSettings, Config):
    policy_fields: ClassVar[tuple[str, ...]] = (
        *("policy", "hidden_sizes", "activation", "recurrent", "memory_size", "normalize_observations"),
        *("text_encoder", *TREE_FIELDS),
        *("vision", "vision_processor", "image_encoder"),
        *("language_model", "language_layers", "language_from_scratch", "lora_rank"),
        *("adapter_size", "adapter_scale", "adapter_rate", "skip_connections", "context_steps", "avoid_repeats"),
    )
    former_values: ClassVar[Mapping[str, Any]] = {"vision_processor": False}

    optimizer: Literal["adam", "soap"] = setting("adam", "soap takes fewer steps than adam, and dearer ones.")
    learning_rate: float = setting(5e-4, "The optimiser's step size.", low=0)
    anneal_steps: int = setting(0, "Env steps over which the step size falls to a fiftieth; 0 keeps it.", low=0)
    minibatch_size: int = setting(256, "Env steps in a gradient step; in whole sequences if recurrent.", low=1)
    max_grad_norm: float = setting(0.5, "Clip the gradient to this norm; 0 for no limit.", low=0)
    weight_decay: float = setting(0.0, "Decoupled weight decay.", low=0)
    freeze: tuple[str, ...] = setting((), "Don't train the weights whose names begin so, such as trunk.0.")
    anchor: float = setting(0.0, "Hold the weights near init's by its Fisher, and its normalisers still.", low=0)

    policy: str = setting("compact", "The network: compact, transformer, graph, llarp, or LangRearrange's tied.")
    hidden_sizes: tuple[int, ...] = setting((64, 64), "The widths of the hidden layers, or of the blocks.", low=1)
    activation: str = setting("tanh", "compact, transformer: tanh, relu or silu.")
    recurrent: bool = setting(False, "compact: add a GRU, and show the policy its own last action.")
    memory_size: int = setting(128, "compact: the width of the GRU.", low=1)
    text_encoder: Literal["words", "recat"] = setting("words", "compact: read text word by word, or as a tree.")
    text_init: str = setting("", "recat: a run of `rollhouse fit recat` whose encoder to start from.")
    normalize_observations: bool = setting(True, "Standardise vector observations by running statistics.")
    vision: str = setting(
        "", "A frozen image encoder: pretrained:rearrange-eyes, a transformers model or module:factory. '' trains one."
    )
    vision_processor: bool = setting(True, "Use a transformers vision model's own preprocessing and pooling.")
    image_encoder: str = setting("", "The encoder to train, as `rollhouse tune` names one; '' is the plain one.")
    language_model: str = setting("", "A frozen transformers model that reads the text. compact needs none.")
    dtype: str = setting("auto", "Of frozen transformers models: auto, float32, bfloat16 or float16.")
    language_layers: int = setting(0, "llarp: keep only this many of the model's first layers; 0 for all.", low=0)
    language_from_scratch: bool = setting(False, "llarp: start the model from random weights, and train them all.")
    lora_rank: int = setting(0, "llarp: the rank of trained terms in the model's attention; 0 for none.", low=0)
    adapter_size: int = setting(4096, "llarp: the hidden width of the adapter from features to a token.", low=1)
    adapter_scale: float = setting(1.0, "llarp: a factor on the adapter's output.", low=0)
    adapter_rate: float = setting(1.0, "llarp: the adapter's step size, as a share of the others'.", low=1e-3)
    skip_connections: bool = setting(False, "llarp: the heads also read the features and each layer's attention.")
    context_steps: int = setting(32, "transformer, llarp: the most steps in context; llarp then starts afresh.", low=1)
    avoid_repeats: bool = setting(False, "llarp: outside training, don't repeat an action on seeing the same again.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden_sizes:
            raise InputError("hidden_sizes needs at least one width")
        if self.policy not in POLICIES:
            raise unknown_name("policy", self.policy, POLICIES)
        if self.policy in ("llarp", "tied") and not self.language_model:
            raise InputError(f"the {self.policy} policy needs a language_model, by name or folder")
        if self.policy in ("transformer", "graph") and self.language_model:
            raise InputError(f"the {self.policy} policy takes no language_model; the llarp policy does")
        if self.policy == "graph" and (self.recurrent or self.vision):
            raise InputError("the graph policy is not recurrent, and takes no frozen vision")
        if self.policy != "llarp" and (self.language_layers or self.language_from_scratch or self.lora_rank):
            raise InputError("language_layers, language_from_scratch and lora_rank are for the llarp policy")
        if self.text_encoder == "recat" and (self.policy != "compact" or self.language_model):
            raise InputError("text_encoder recat is for compact without a language_model; others take --wrap recat:DIR")
        if self.anchor and not self.init:
            raise InputError("anchor holds the weights near those of --init, so it needs one")
        if self.image_encoder:
            Design.parse(self.image_encoder)
        if self.text_init and self.text_encoder != "recat":
            raise InputError("text_init needs --text-encoder recat")


class ActorCriticAgent(Agent):
    policy: ActorCritic
    supports_teams = True
    supports_data_parallel = True

    @classmethod
    def build_policy(cls, config: NetworkConfig, spec: EnvSpec) -> ActorCritic:
        policy = POLICIES[config.policy](config, spec)
        if config.image_encoder:
            if not (shapes := policy.encoder.image_shapes):
                raise InputError("image_encoder needs an image that no frozen --vision reads")
            policy.encoder.images = nn.ModuleList(CellEncoder(Design.parse(config.image_encoder), *s) for s in shapes)
        return policy

    def __init__(self, config: NetworkConfig, policy: ActorCritic, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        named = dict(policy.named_parameters())
        for prefix in config.freeze:
            if not (frozen := [name for name in named if f"{name}.".startswith(f"{prefix}.")]):
                raise unknown_name("layer to freeze", prefix, dict.fromkeys(name.rpartition(".")[0] for name in named))
            for name in frozen:
                named[name].requires_grad_(False)
        if not any(weights.requires_grad for weights in named.values()):
            raise InputError("freeze leaves nothing to train")
        for module in policy.modules():
            if isinstance(module, Normalizer) and config.anchor:
                module.frozen = True

    def build_optimizer(self, eps: float) -> FlatAdam:
        kind = OPTIMIZERS[self.config.optimizer]
        optimizer = kind(self.policy, self.config.max_grad_norm, self.config.weight_decay, eps)
        if self.config.anchor:
            from rollhouse.methods.merging.anchor import anchor_pull

            optimizer.penalty = anchor_pull(self.policy, self.config.init, self.config.anchor)
        return optimizer


def start_text_encoder(config: NetworkConfig, policy: nn.Module) -> None:
    source = TreeEncoder.load(config.text_init)
    own = next(module for module in policy.modules() if isinstance(module, TreeEncoder))
    try:
        own.load_state_dict(source.state_dict())
    except RuntimeError:
        raise InputError(
            f"the encoder of {config.text_init} has other sizes; match its {', '.join(TREE_FIELDS)}"
        ) from None


def _compact(config: NetworkConfig, spec: EnvSpec) -> ActorCritic:
    tree = TreeEncoder(config.to_settings()) if config.text_encoder == "recat" else None
    return CompactPolicy(
        spec,
        config.hidden_sizes,
        config.activation,
        config.memory_size if config.recurrent else 0,
        config.text_size,
        config.normalize_observations,
        _vision(config),
        PretrainedTextEncoder(config.language_model, choose_dtype(config.dtype, config.device))
        if config.language_model
        else tree,
    )


def _transformer(config: NetworkConfig, spec: EnvSpec) -> ActorCritic:
    shape = config.hidden_sizes, config.activation, config.context_steps
    return TransformerPolicy(spec, *shape, config.normalize_observations, _vision(config))


def _graph(config: NetworkConfig, spec: EnvSpec) -> ActorCritic:
    return GraphPolicy(spec, config.hidden_sizes, config.activation, config.normalize_observations)


def _llarp(config: NetworkConfig, spec: EnvSpec) -> ActorCritic:
    from rollhouse.agents.llarp.policy import LanguageModelPolicy
    from rollhouse.llm_bridges.causal import CausalBackbone

    backbone = CausalBackbone(
        config.language_model,
        config.language_layers,
        choose_dtype(config.dtype, config.device),
        config.lora_rank,
        config.language_from_scratch,
        taps=config.skip_connections,
    )
    return LanguageModelPolicy(
        spec,
        backbone,
        _vision(config),
        config.normalize_observations,
        config.adapter_size,
        config.adapter_scale,
        config.adapter_rate,
        config.hidden_sizes,
        config.context_steps,
        config.avoid_repeats,
    )


def _tied(config: NetworkConfig, spec: EnvSpec) -> ActorCritic:
    from rollhouse.agents.policies.tied.policy import TiedPolicy

    language = PretrainedTextEncoder(config.language_model, choose_dtype(config.dtype, config.device))
    return TiedPolicy(spec, _vision(config), language, config.hidden_sizes, config.text_size)


POLICIES: dict[str, Callable[[NetworkConfig, EnvSpec], ActorCritic]] = {
    "compact": _compact,
    "transformer": _transformer,
    "graph": _graph,
    "llarp": _llarp,
    "tied": _tied,
}


def _vision(config: NetworkConfig) -> Any:
    name = config.vision
    if not name:
        return None
    if name.startswith("pretrained:") and name not in PRETRAINED_ENCODERS:
        raise unknown_name("visual encoder", name, PRETRAINED_ENCODERS)
    reference = PRETRAINED_ENCODERS.get(name, name)
    if not reference.partition(":")[2].isidentifier():
        return PretrainedImageEncoder(
            name, choose_dtype(config.dtype, config.device), None if config.vision_processor else 224
        )
    encoder = resolve(reference)()
    if not isinstance(encoder, nn.Module) or not hasattr(encoder, "output_size"):
        raise InputError(f"{name} must return a torch module that has an `output_size`")
    return encoder.requires_grad_(False).eval()
