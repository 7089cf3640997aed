"""What `ppo` and `bc` need of a policy. Any subclass trains under both."""

import copy
from abc import abstractmethod

from torch import Tensor, nn

from rollhouse.agents.policies.central_critic import CentralView
from rollhouse.engine import random
from rollhouse.engine.agent import Decision, Policy
from rollhouse.engine.env import Step
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Obs, Tensors, prefixed
from rollhouse.nn.actions import action_head
from rollhouse.nn.observations import ObservationEncoder


class ActorCritic(Policy):
    """A network under an action head and a value head. A team's agents share it."""

    recurrent: bool  # whether it must learn from sequences
    learns_in_fixed_shapes = True  # False leaves the updates out of CUDA graphs, even where acting is `capturable`
    critic: nn.Module

    def __init__(self, spec: EnvSpec, encoder: ObservationEncoder) -> None:
        super().__init__()
        self.agent_shape, self.encoder, self.head = spec.agent_shape, encoder, action_head(spec)
        self.central: CentralView | None = None

    @abstractmethod
    def forward(self, inputs: Tensors, memory: Tensors, first: Tensor | None = None) -> tuple[Tensor, Tensor, Tensors]:
        """The head's outputs, the critic's input and, after a single step, the new memory.

        Given `first`, which marks where episodes begin, the inputs are `[T, B, ...]` sequences that follow `memory`.
        """

    def prepare(self, obs: Obs, memory: Tensors) -> Tensors:
        """The network's inputs for one step, which is all that learning keeps of it.

        A policy whose memory has a `last_action` finds there, and among its inputs, the action that was carried out.
        """
        inputs = self.encoder.prepare(obs)
        return inputs | {"last_action": memory["last_action"]} if "last_action" in memory else inputs

    def auxiliary_losses(self, key: Tensor) -> Tensors:
        """Named losses on data of the policy's own, drawn from the scalar `key`. `bc` adds them at each step."""
        return {}

    def centralize(self, critic_input: Tensor, state: Tensor | None) -> Tensor:
        """The critic's input. In a team it adds the global state, or all the agents' features."""
        return critic_input if self.central is None else self.central(critic_input, state)

    def value(self, critic_input: Tensor) -> Tensor:
        """The value `[...]` of `centralize`'s `[..., features]`."""
        return self.critic(critic_input).squeeze(-1)

    def new_critic(self) -> nn.Module:
        """A further critic, as of costs, from the critic's input to `[..., 1]`. It is no part of the policy."""
        return copy.deepcopy(self.critic)

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        inputs = self.prepare(step.obs, memory)
        outputs, _, memory = self(inputs, memory)
        return self.choose(outputs, inputs, step, memory, key, greedy)

    def choose(
        self, outputs: Tensor, inputs: Tensors, step: Step, memory: Tensors, key: Tensor, greedy: bool
    ) -> Decision:
        """The rest of `act`: sample from the head's `outputs` `[N, (A), size]`."""
        keys = random.bits(key, *self.agent_shape) if self.agent_shape else key
        choice = self.head.choose(outputs, step.action_mask, keys, greedy)
        return self.decide(choice, memory, prefixed("input", inputs) | {"choice": choice})

    def decide(self, choice: Tensor, memory: Tensors, record: Tensors) -> Decision:
        """The decision to carry out `choice`, whoever made it."""
        if "last_action" in memory:
            memory = memory | {"last_action": self.head.features(choice)}
        return Decision(self.head.to_action(choice), memory, record)
