"""A conditional VAE of one object's next move, shared by all objects."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.engine import distributed, random
from rollhouse.engine.config import setting
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.nn.layers import MLP, linear
from rollhouse.nn.normalizer import Normalizer
from rollhouse.world_models.base import Prediction, WorldModel, checked_history
from rollhouse.world_models.object_entries import ObjectEntries
from rollhouse.world_models.tracks import COLUMNS, KIND, KINDS, MOTION, RADIUS, VX, clearance, solid

LLCP_FIELDS = ("objects", "neighbours", "width", "condition_size", "latent_size")
MIN_SCALE = 0.05  # in standardised moves: a thing that never moves must not stand out by the network's own error
STILL_WEIGHT = 0.1  # the sampling weight of an object at rest, relative to a moving one


@dataclass(kw_only=True)
class LLCPSettings:
    """The conditional VAE's sizes, and the false-alarm rate."""

    objects: dict[str, Any] = setting({}, "Which entries of the observation are which object's, the agent first.")
    neighbours: int = setting(2, "The nearest objects that one reacts to.", low=0)
    width: int = setting(64, "The width of the networks.", low=1)
    condition_size: int = setting(16, "The size of the VAE's condition, which encodes an object's context.", low=1)
    latent_size: int = setting(2, "The size of the VAE's latent. A large one leaks the motion.", low=1)
    false_alarms: float = setting(0.05, "The false-positive rate on held-out safe episodes.", 0, 1)


class LLCP(WorldModel):
    """A world model over tracks `[..., objects, COLUMNS]`. The agent is one more object, so it takes no actions."""

    def __init__(self, spec: EnvSpec, settings: LLCPSettings) -> None:
        super().__init__()
        self.spec, self.settings, width, size = spec, settings, settings.width, settings.condition_size
        # Leaving an object out must not leave fewer neighbours than the model has ever seen.
        self._neighbours = settings.neighbours
        if settings.objects:
            harmful = ObjectEntries(settings.objects, spec.observation_space, torch.device("cpu")).harmful
            self._neighbours = min(settings.neighbours, max(1, harmful - 1))
        self.motions, self.moves = Normalizer(MOTION, robust=False), Normalizer(MOTION, robust=False)
        self.own = MLP(MOTION + 1 + KINDS, [width, width], "silu")
        self.neighbour = MLP(2 * MOTION + 3 + KINDS, [width, width], "silu")
        self.scene = MLP(2 * VX, [width], "silu")
        self.fuse = MLP(3 * width, [width], "silu").with_output(size, 1.0)
        self.encoder = MLP(MOTION + size, [width], "silu").with_output(2 * settings.latent_size, 0.1)
        self.decoder = MLP(settings.latent_size + size, [width], "silu").with_output(MOTION, 0.1)
        self.coasting = linear(MOTION, MOTION, 0.0)
        self.scales = nn.Buffer(torch.ones(KINDS))  # of the residuals of each kind
        self.threshold: Tensor = nn.Buffer(torch.tensor(torch.inf))  # infinite until it has been calibrated

    def update_statistics(self, before: Tensor, after: Tensor) -> None:
        self.motions.update(before[..., :MOTION])
        self.moves.update((after - before)[solid(before)][:, :MOTION])

    def loss(self, before: Tensor, after: Tensor, key: Tensor) -> tuple[Tensor, Tensors]:
        """On one object of each of the scenes `[B, objects, COLUMNS]`."""
        moves, keys = (after - before)[..., :MOTION], random.bits(key, len(before))
        weights = torch.where(moves.any(-1), 1.0, STILL_WEIGHT) * solid(before)
        chosen = random.categorical(keys, weights.log()).unsqueeze(1)
        target = self.moves(moves.take_along_dim(chosen.unsqueeze(2), 1))
        condition, inertial = self._condition(before, chosen, torch.ones_like(before[..., 0], dtype=torch.bool))
        mean, log_variance = self.encoder(torch.cat([target, condition], -1)).chunk(2, -1)
        noise = random.normal(random.fold(keys, -2), self.settings.latent_size).unsqueeze(1)
        drawn = mean + noise * (log_variance / 2).exp()
        error = (self.decoder(torch.cat([drawn, condition], -1)) + inertial - target).abs().sum(-1).mean()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(-1).mean() / 2
        return error + divergence, {"model/error": error.detach(), "model/divergence": divergence.detach()}

    def expected(self, tracks: Tensor, present: Tensor | None = None, latent: Tensor | None = None) -> Tensor:
        """`[..., objects, MOTION]` one step on, decoded from a latent of zeros unless one is given."""
        scenes = tracks.reshape(-1, *tracks.shape[-2:])
        there = torch.ones_like(tracks[..., 0], dtype=torch.bool) if present is None else present
        everyone = torch.arange(scenes.shape[1], device=tracks.device).expand(len(scenes), -1)
        condition, inertial = self._condition(scenes, everyone, there.reshape(everyone.shape))
        latent = condition.new_zeros(*everyone.shape, self.settings.latent_size) if latent is None else latent
        move = (self.decoder(torch.cat([latent, condition], -1)) + inertial) / self.moves.scale + self.moves.mean
        return tracks[..., :MOTION] + move.view(*tracks.shape[:-1], MOTION) * solid(tracks).unsqueeze(-1)

    def anomaly_scores(self, residuals: Tensor, tracks: Tensor) -> Tensor:
        """`[..., objects]`: each residual's norm, divided by the scale of the object's kind."""
        return self._lengths(residuals) / self.scales[tracks[..., KIND].long()] * solid(tracks)

    @torch.no_grad()
    def calibrate(self, before: Tensor, after: Tensor, episodes: Tensor) -> None:
        """Set the scales and the threshold on held-out safe steps, given the episode of each."""
        residuals, kinds = after[..., :MOTION] - self.expected(before), before[..., KIND].long()
        lengths, scales, threshold = self._lengths(residuals), torch.ones_like(self.scales), self.threshold.clone()
        for kind in kinds.unique().tolist():
            scales[kind] = lengths[kinds == kind].quantile(0.99).clamp(min=MIN_SCALE)
        self.scales.copy_(distributed.average(scales))
        if len(episodes):
            names, index = episodes.unique(return_inverse=True)
            scores = self.anomaly_scores(residuals, before).amax(1)
            peaks = lengths.new_zeros(len(names)).scatter_reduce(0, index, scores, "amax")
            threshold = peaks.quantile(1 - self.settings.false_alarms)
        self.threshold.copy_(distributed.average(threshold))

    @torch.no_grad()
    def predict(self, observations: Any, actions: Any, *, seed: int | None = None) -> Prediction:
        """From tracks to tracks. The `actions` only count the steps. The cost is 1 at a contact, and the reward 0."""
        shape = tuple(getattr(observations, "shape", ()))
        if len(shape) != 4 or shape[-1] != COLUMNS:
            raise InputError(f"llcp takes tracks, an array of (steps, episodes, objects, {COLUMNS}), not of {shape}")
        spec = EnvSpec(spaces.Box(-torch.inf, torch.inf, shape[2:]), self.spec.action_space)
        seen, actions = checked_history(spec, observations, actions, self.scales.device)
        assert isinstance(seen, Tensor)
        require_kinds(seen)
        key = torch.tensor(random.derive_seed(seed or 0, "prediction"), device=seen.device)
        scenes, size = [seen[-1]], (*seen.shape[1:3], self.settings.latent_size)
        for step_key in random.bits(key, len(actions) - len(seen) + 1):
            latent = None if seed is None else random.normal(step_key, torch.Size(size).numel()).view(size)
            scenes.append(torch.cat([self.expected(scenes[-1], None, latent), seen[-1][..., MOTION:]], -1))
        future = torch.stack(scenes[1:])
        cost = (clearance(future) < 0).any(-1).float()
        return Prediction(future, torch.zeros_like(cost), cost, torch.ones_like(cost))

    def _lengths(self, residuals: Tensor) -> Tensor:
        return (residuals * self.moves.scale).norm(dim=-1)

    def _condition(self, scenes: Tensor, chosen: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Of the `chosen` `[B, C]` objects: their situation, and the move that follows from their own motion."""
        motions = self.motions(scenes[..., :MOTION])
        traits = torch.cat([scenes[..., RADIUS:KIND], functional.one_hot(scenes[..., KIND].long(), KINDS)], -1)
        own, own_traits = (part.take_along_dim(chosen.unsqueeze(2), 1) for part in (motions, traits))
        indices = torch.arange(scenes.shape[1], device=scenes.device)
        reacted_to = solid(scenes) & present

        # The scene is where the harmless things, such as goals, lie.
        marks = (~reacted_to & present).float().unsqueeze(1)
        towards = marks @ motions[..., :VX] - marks.sum(-1, keepdim=True) * own[..., :VX]
        scene = torch.cat([towards / marks.sum(-1, keepdim=True).clamp(min=1), own[..., :VX]], -1)

        places = scenes[..., :VX]
        apart = (places.unsqueeze(1) - places.take_along_dim(chosen.unsqueeze(2), 1).unsqueeze(2)).norm(dim=-1)
        apart = apart.masked_fill(~reacted_to.unsqueeze(1) | (indices == chosen.unsqueeze(2)), torch.inf)
        distance, nearest = apart.topk(min(self._neighbours, len(indices) - 1), largest=False)
        others = torch.cat([motions, traits], -1).unsqueeze(1).take_along_dim(nearest.unsqueeze(3), 2)
        mine = own.unsqueeze(2).expand(-1, -1, nearest.shape[2], -1)
        relative = others[..., :MOTION] - mine
        gap = relative[..., :VX].norm(dim=-1, keepdim=True)
        inputs = [relative[..., :VX] / gap.clamp(min=1e-6), relative[..., VX:], gap, (-4 * gap).exp() * 4, mine]
        messages = self.neighbour(torch.cat([*inputs, others[..., MOTION:]], -1)) * distance.isfinite().unsqueeze(3)

        parts = [self.own(torch.cat([own, own_traits], -1)), messages.sum(2), self.scene(scene)]
        return self.fuse(torch.cat(parts, -1)), self.coasting(own)


def require_kinds(tracks: Tensor) -> None:
    """Refuse tracks `[..., objects, COLUMNS]` that are not finite or have an unknown kind."""
    kinds = tracks[..., KIND]
    if not tracks.isfinite().all() or ((kinds < 0) | (kinds >= KINDS) | (kinds != kinds.round())).any():
        raise InputError(f"tracks must be finite, with a whole number from 0 to {KINDS - 1} in their column of kinds")
