"""HASAC's networks: an actor for each agent, and twin critics over the whole team."""

import math
from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor, distributions, nn
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.engine.agent import Decision, Policy
from rollhouse.engine.env import Step
from rollhouse.engine.spaces import Space, layout
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Obs, Tensors, prefixed, section, tree_map
from rollhouse.nn.actions import Categorical, Continuous, pad_agents
from rollhouse.nn.layers import MLP
from rollhouse.nn.observations import ObservationEncoder, join
from rollhouse.nn.own import MakeOwn

MIN_LOG_STD, MAX_LOG_STD = -20.0, 2.0


def squashed_log_prob(unsquashed: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """The log-density of tanh(u), for u = mean + `noise` · std. It stays finite at the bounds."""
    log_derivative = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
    return -(0.5 * noise.square() + log_std + log_derivative).sum(-1) - noise.shape[-1] * math.log(2 * math.pi) / 2


class SquashedGaussian(Continuous):
    """tanh of a Gaussian whose mean and standard deviation both depend on the observation."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.input_size = 2 * self.feature_size

    def sample(self, outputs: Tensor, mask: Tensor | None, key: Tensor) -> tuple[Tensor, Tensor]:
        """A choice and its log-probability, both with gradients."""
        noise = random.normal(key, self.feature_size)
        mean, log_std = self._split(outputs)
        unsquashed = torch.addcmul(mean, noise, log_std.exp())
        return unsquashed.tanh(), squashed_log_prob(unsquashed, noise, log_std)

    def choose(self, outputs: Tensor, mask: Tensor | None, key: Tensor, greedy: bool) -> Tensor:
        mean, log_std = self._split(outputs)
        return (mean if greedy else torch.addcmul(mean, random.normal(key, self.feature_size), log_std.exp())).tanh()

    def uniform(self, mask: Tensor | None, key: Tensor) -> Tensor:
        return random.signed_uniform(key, self.feature_size)

    def explore(self, outputs: Tensor, noise: Tensor, uniform: Tensor | None) -> Tensor:
        """The choice for standard normal `noise`: a draw from the policy or, where `uniform` is true, from the Box."""
        mean, log_std = self._split(outputs)
        choice = torch.addcmul(mean, noise, log_std.exp()).tanh()
        return choice if uniform is None else torch.where(uniform, (noise / math.sqrt(2)).erf(), choice)

    def features(self, choice: Tensor) -> Tensor:
        return choice

    def distribution(self, outputs: Tensor, mask: Tensor | None) -> distributions.Distribution:
        """Before the tanh, which changes no divergence."""
        mean, log_std = self._split(outputs)
        return distributions.Independent(distributions.Normal(mean, log_std.exp(), validate_args=False), 1)

    def target_entropy(self, share: float) -> float:
        return -self.feature_size

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, -1)
        return mean, log_std.clamp(MIN_LOG_STD, MAX_LOG_STD)


class _Choices(distributions.Categorical):
    """Torch's own KL divergence of categoricals has a boolean index, which no graph can hold."""


@distributions.register_kl(_Choices, _Choices)
def _divergence(first: _Choices, second: _Choices) -> Tensor:
    return (first.probs * (first.logits - second.logits)).sum(-1)


class GumbelCategorical(Categorical):
    """A categorical head with reparameterised samples."""

    def sample(self, outputs: Tensor, mask: Tensor | None, key: Tensor) -> tuple[Tensor, Tensor]:
        """A choice as one-hot features, and its log-probability, with straight-through Gumbel-softmax gradients."""
        log_probs = self.logits(outputs, mask).log_softmax(-1)
        noisy = log_probs - random.uniform(key, self.real.numel()).view_as(log_probs).log().neg().log()
        soft = noisy.softmax(-1)
        one_hot = torch.zeros_like(soft).scatter_(-1, noisy.argmax(-1, keepdim=True), 1.0) + (soft - soft.detach())
        return one_hot[..., self.real] if self.ragged else one_hot.flatten(-2), (one_hot * log_probs).sum((-2, -1))

    def uniform(self, mask: Tensor | None, key: Tensor) -> Tensor:
        return self.choose(torch.zeros(*key.shape, self.input_size, device=key.device), mask, key, greedy=False)

    def distribution(self, outputs: Tensor, mask: Tensor | None) -> distributions.Distribution:
        parts = _Choices(logits=self.logits(outputs, mask), validate_args=False)
        return distributions.Independent(parts, 1)

    def target_entropy(self, share: float) -> float:
        return share * sum(map(math.log, self.sizes))

    def max_entropy(self, mask: Tensor) -> Tensor:
        """`[B]`: the entropy of a uniform choice among the legal actions."""
        zeros = torch.zeros(len(mask), self.input_size, device=mask.device)
        return self.logits(zeros, mask).logsumexp(-1).clamp(min=0).sum(-1)

    def alternatives(self, features: Tensor) -> Tensor:
        """`[B, input_size, input_size]`: for each choice of each part, `features` with that part changed to it."""
        part = torch.zeros(self.input_size, dtype=torch.int64, device=features.device)
        part = part.index_fill_(0, self.columns[:, 0], 1).cumsum(0)
        changed = torch.eye(self.input_size, device=features.device)
        return torch.where(part.unsqueeze(1) == part, changed, features.unsqueeze(1))


class Actor(nn.Module):
    """One agent's MLP, from its inputs `[B, ...]` to its head's parameters `[B, head.input_size]`."""

    def __init__(
        self,
        observations: Space,
        actions: Space,
        hidden_sizes: Sequence[int],
        normalize: bool,
        image_size: int,
        encoder: MakeOwn | None = None,
    ) -> None:
        super().__init__()
        self.encoder = ObservationEncoder(observations, normalize, image_size=image_size, own=encoder)
        self.head = SquashedGaussian(actions) if isinstance(actions, spaces.Box) else GumbelCategorical(actions)
        self.network = MLP(self.encoder.output_size, hidden_sizes, "relu").with_output(self.head.input_size, 0.01)

    def forward(self, inputs: Tensors) -> Tensor:
        return self.network(join(self.encoder(inputs)))


class Actors(Policy):
    """Separate actors, each on its own observation. Inside, a lone agent has an agent axis too."""

    def __init__(
        self,
        spec: EnvSpec,
        hidden_sizes: Sequence[int],
        normalize: bool,
        image_size: int,
        encoder: MakeOwn | None = None,
    ) -> None:
        super().__init__()
        self.members = [
            Actor(spec.observation_space, own, hidden_sizes, normalize, image_size, encoder)
            for own in spec.action_spaces
        ]
        self.actors = nn.ModuleList(self.members)
        self.alone, self.padded = spec.team is None, spec.team is not None and not spec.team.equal_actions
        self.dtype = layout(spec.action_space).torch_dtype

    def prepare(self, obs: Obs) -> Tensors:
        """The actors' inputs, as `[N, agents, ...]`."""
        return tree_map(self.with_agent_axis, self.members[0].encoder.prepare(obs))

    def with_agent_axis(self, values: Tensor) -> Tensor:
        return values.unsqueeze(1) if self.alone else values

    def act(
        self,
        step: Step,
        memory: Tensors,
        key: Tensor,
        greedy: bool,
        uniform: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> Decision:
        """Where the flag `uniform` is true, every legal action is equally likely.

        `noise` `[N, agents, widest action]` replaces the independent draws of the actors whose actions are a Box.
        """
        record, choices = prefixed("input", self.prepare(step.obs)), []
        for agent, (actor, own_key) in enumerate(zip(self.members, random.bits(key, len(self.members)).T, strict=True)):
            mask = None if step.action_mask is None else self.with_agent_axis(step.action_mask)[:, agent]
            head, outputs = actor.head, actor(inputs_of(agent, record))
            if noise is not None and isinstance(head, SquashedGaussian):
                choice = head.explore(outputs, noise[:, agent, : head.feature_size], uniform)
            else:
                choice = head.choose(outputs, mask, own_key, greedy)
                if uniform is not None:
                    choice = torch.where(uniform, head.uniform(mask, own_key), choice)
            choices.append(choice)
        pairs = list(zip(self.members, choices, strict=True))
        features = [actor.head.features(choice) for actor, choice in pairs]
        if step.alive is not None:
            features = [own * step.alive[:, agent, None] for agent, own in enumerate(features)]
        record["actions"] = join(features)
        return Decision(self._joint([actor.head.to_action(choice) for actor, choice in pairs]), memory, record)

    def _joint(self, actions: list[Tensor]) -> Tensor:
        if self.padded:
            return pad_agents([action.reshape(len(action), -1) for action in actions]).to(self.dtype)
        return actions[0] if self.alone else torch.stack(actions, 1)


class Critics(nn.Module):
    """Twin Q networks of the joint action and the global state or, where the env has none, all the observations."""

    def __init__(
        self,
        spec: EnvSpec,
        policy: Actors,
        hidden_sizes: Sequence[int],
        normalize: bool,
        image_size: int,
        encoder: MakeOwn | None = None,
    ) -> None:
        super().__init__()
        observations = spec.observation_space if spec.state_space is None else spec.state_space
        copies = len(policy.members) if spec.state_space is None else 1
        own = encoder if spec.state_space is None else None  # a user's encoder is for the observation
        self.encoder = ObservationEncoder(observations, normalize, image_size=image_size, own=own)
        width = copies * self.encoder.output_size + sum(actor.head.feature_size for actor in policy.members)
        self.twins = nn.ModuleList(MLP(width, hidden_sizes, "relu", norm=True).with_output(1, 0.01) for _ in range(2))

    def encode(self, inputs: Tensors) -> Tensor:
        return join(self.encoder(inputs)).flatten(1)

    def forward(self, features: Tensor, actions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Each twin's Q value `[...]`, from `features` `[..., F]` and each agent's action features `[..., size]`."""
        joined = torch.cat([features, *actions], -1)
        first, second = (twin(joined).squeeze(-1) for twin in self.twins)
        return first, second


def inputs_of(agent: int, batch: Tensors) -> Tensors:
    """What one actor sees of a batch."""
    return {name: values[:, agent] for name, values in section("input", batch).items()}


def mask_of(agent: int, batch: Tensors) -> Tensor | None:
    """One actor's legal actions in a batch, if the env has masks."""
    return batch["mask"][:, agent] if "mask" in batch else None


def critic_inputs(batch: Tensors) -> Tensors:
    """What the critics see of a batch."""
    return section("state", batch) or section("input", batch)
