"""The input of a team's centralised critic."""

import torch
from torch import Tensor, nn

from rollhouse.engine.spaces import is_image
from rollhouse.engine.spec import EnvSpec
from rollhouse.nn.observations import ObservationEncoder, join


class CentralView(nn.Module):
    """Appends the env's global state to each agent's features; or, without a vector state, all the agents' features."""

    def __init__(self, spec: EnvSpec, features: int, normalize: bool) -> None:
        super().__init__()
        space = spec.state_space
        self.encoder = None if space is None or is_image(space) else ObservationEncoder(space, normalize)
        self.output_size = features + (self.encoder.output_size if self.encoder else features * spec.agent_shape[0])

    def forward(self, own: Tensor, state: Tensor | None) -> Tensor:
        """`own` is `[..., agents, features]`."""
        shared = own.flatten(-2)
        if self.encoder is not None:
            assert state is not None
            shared = join(self.encoder(self.encoder.prepare(state)))
        return torch.cat([own, shared.unsqueeze(-2).expand(*own.shape[:-1], -1)], -1)

    def update_statistics(self, state: Tensor) -> None:
        if self.encoder is not None:
            self.encoder.update_statistics(self.encoder.prepare(state))
