"""The features, the linear operators that are fitted on them, and their forecasts."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rollhouse.engine import distributed
from rollhouse.engine.config import setting
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.nn.actions import head_for
from rollhouse.nn.layers import MLP
from rollhouse.nn.normalizer import Normalizer
from rollhouse.world_models.base import Prediction, WorldModel, checked_history, checked_rows
from rollhouse.world_models.dpnets import scores
from rollhouse.world_models.dpnets.scores import Sde, moment, regress
from rollhouse.world_models.dpnets.vectors import Vectoriser

DPNET_FIELDS = ("features", "hidden_sizes")


@dataclass(kw_only=True)
class DPNetSettings:
    """The sizes and the objective of a `DPNet`."""

    features: int = setting(8, "The learned features, beside a constant.", low=1)
    hidden_sizes: tuple[int, ...] = setting((64, 64), "The widths of the networks' hidden layers.", low=1)
    score: Literal["relaxed", "projection"] = setting("relaxed", "What the features maximise, in discrete time.")
    distortion_weight: float = setting(1.0, "The weight of keeping the features orthonormal.", low=0)
    lag: int = setting(1, "The steps that the features, and forecasts under the policy, span at once.", low=1)
    time_step: float = setting(1.0, "The time that one step takes.", low=1e-12)


class Modes(NamedTuple):
    """The slowest first. The first is the constant, whose eigenvalue is 1 unless episodes terminate."""

    eigenvalues: Tensor  # complex, of `lag` steps
    time_scales: Tensor  # in the unit of `time_step`


class DPNet(WorldModel):
    """A state is lifted to a constant, the features, the expected reward and cost, and the standardised observation.

    An operator maps that to the next lifted state, the reward and the cost. Termination leads to a state of zeros,
    so the constant's forecast is the chance that the episode is still running.
    """

    def __init__(self, spec: EnvSpec, settings: DPNetSettings) -> None:
        super().__init__()
        self.spec, self.settings, self.vectors = spec, settings, Vectoriser(spec.observation_space)
        self.inputs = inputs = self.vectors.size
        self.normalizer, self.outcome_normalizer = Normalizer(inputs), Normalizer(2, robust=False)
        # tanh, since the generator needs second derivatives.
        self.encoder = MLP(inputs, settings.hidden_sizes, "tanh").with_output(settings.features, 1.0)
        self.outcomes = MLP(inputs, settings.hidden_sizes, "tanh").with_output(2, 0.1)
        self.action_head = head_for(spec.action_space).requires_grad_(False)
        learned = 1 + settings.features
        self.size = size = learned + 2 + inputs
        self.operator = nn.Buffer(torch.zeros(size, size + 2, dtype=torch.float64))  # under the behaviour policy
        # The same over `lag` steps, to the lifted state alone.
        self.leap = nn.Buffer(torch.zeros(size, size, dtype=torch.float64))
        # `leap`, on the constant and the features alone.
        self.slow = nn.Buffer(torch.zeros(learned, learned, dtype=torch.float64))
        terms = 1 + self.action_head.feature_size
        # On the lifted state times a constant, and times each feature of the action.
        self.controlled = nn.Buffer(torch.zeros(size * terms, size + 2, dtype=torch.float64))

    def update_statistics(self, transitions: Tensors) -> None:
        self.normalizer.update(transitions["before"])
        self.outcome_normalizer.update(transitions["outcomes"])

    def loss(self, sequences: Tensors, sde: Sde | None = None) -> tuple[Tensor, Tensors]:
        """`sequences` of `lag` steps hold flat observations `before` and `after`, `outcomes`, `first` and `goes_on`."""
        pairs = _ends(sequences)
        if sde:
            before, rates = scores.generated(self._features, pairs["before"], sde)
            covariances = [moment(before, before)]
            score = scores.generator_score(covariances[0], moment(before, rates))
        else:
            before, after = self._features(torch.stack([pairs["before"], pairs["after"]]))
            covariances = [moment(before, before), moment(after, after)]
            measure = scores.relaxed_score if self.settings.score == "relaxed" else scores.projection_score
            score = measure(covariances[0], covariances[1], moment(before, after * pairs["goes_on"].unsqueeze(1)))
        distortion = torch.stack([*map(scores.metric_distortion, covariances)]).sum()
        expected = self.outcomes(self.normalizer(pairs["before"]))
        error = (expected - self.outcome_normalizer(pairs["outcomes"])).square().mean()
        metrics = {"model/score": score, "model/distortion": distortion, "model/outcomes": error}
        loss = self.settings.distortion_weight * distortion - score + error
        return loss.float(), {name: value.detach() for name, value in metrics.items()}

    @torch.no_grad()
    def fit_operators(self, sequences: Tensors, sde: Sde | None = None) -> None:
        """By least squares on the frozen features. These sequences hold each `action` too."""

        def solved(inputs: Tensor, targets: Tensor) -> Tensor:
            return regress(distributed.average(moment(inputs, inputs)), distributed.average(moment(inputs, targets)))

        def lifted(pairs: Tensors) -> tuple[Tensor, Tensor]:
            return self._lifted(pairs["before"]), self._lifted(pairs["after"]) * pairs["goes_on"].unsqueeze(1)

        step, learned, settings = {name: values[0] for name, values in sequences.items()}, len(self.slow), self.settings
        before, after = lifted(step)
        targets = torch.cat([after, step["outcomes"]], 1)
        self.operator.copy_(solved(before, targets))
        self.controlled.copy_(solved(self._with_actions(before, step["action"]), targets))
        before, after = scores.generated(self._lifted, step["before"], sde) if sde else lifted(_ends(sequences))
        leap, slow = solved(before, after), solved(before[:, :learned], after[:, :learned])
        if sde:  # those two are generators
            self.operator[:, : self.size] = torch.linalg.matrix_exp(settings.time_step * leap)
            leap, slow = (torch.linalg.matrix_exp(settings.lag * settings.time_step * part) for part in (leap, slow))
        self.leap.copy_(leap)
        self.slow.copy_(slow)

    def predict(self, observations: Any, actions: Any, *, seed: int | None = None) -> Prediction:
        """The mean future under `actions`. It is never sampled, so `seed` has no effect."""
        seen, actions = checked_history(self.spec, observations, actions, self.operator.device)
        vectors = self.vectors(seen)
        return self._predict(vectors[-1], list(actions[len(vectors) - 1 :]))

    def forecast(self, observations: Any, steps: int) -> Prediction:
        """The mean future of `[B, ...]` observations, under the behaviour policy."""
        if not isinstance(steps, int) or steps < 1:
            raise InputError(f"steps must be a whole number from 1, not {steps!r}")
        return self._predict(self._checked(observations), [None] * steps)

    @torch.no_grad()
    def value(self, observations: Any, gamma: float, *, cost: bool = False) -> Tensor:
        """That policy's discounted sum of rewards, or of costs, from `[B, ...]` observations. It has no time limit."""
        if not 0 <= gamma * self.spectral_radius < 1 or gamma >= 1:
            most = 1 / max(1.0, self.spectral_radius)
            raise InputError(f"gamma must be from 0 to below {most:.4g}, or the model's sum diverges, and is {gamma}")
        advance, outcomes = self.operator.split([self.size, 2], 1)
        within_lag = torch.zeros_like(advance[0])
        for _ in range(self.settings.lag):
            within_lag = outcomes[:, int(cost)] + gamma * advance @ within_lag
        weights = torch.linalg.solve(
            torch.eye(self.size).to(advance) - gamma**self.settings.lag * self.leap, within_lag
        )
        return (self._lifted(self._checked(observations)).double() @ weights).float()

    def modes(self) -> Modes:
        values = self._spectrum()[0]
        return Modes(values, self.settings.lag * self.settings.time_step / values.abs().log().clamp(max=0).abs())

    @torch.no_grad()
    def eigenfunctions(self, observations: Any) -> Tensor:
        """`[B, modes]`, complex: each mode at each observation."""
        vectors = self._spectrum()[1]
        return self._features(self._checked(observations)).to(vectors.dtype) @ vectors

    @property
    def spectral_radius(self) -> float:
        """For one step. Above 1, long forecasts grow without bound."""
        return float(torch.linalg.eigvals(self.leap).abs().max()) ** (1 / self.settings.lag)

    def _spectrum(self) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eig(self.slow)
        order = values.abs().argsort(descending=True, stable=True)
        return values[order], vectors[:, order]

    @torch.no_grad()
    def _predict(self, start: Tensor, actions: list[Tensor] | list[None]) -> Prediction:
        states, outcomes = [self._lifted(start).double()], []
        for action in actions:
            state = states[-1]
            reached = state @ self.operator if action is None else self._with_actions(state, action) @ self.controlled
            leaps = action is None and len(states) % self.settings.lag == 0
            states.append(states[-self.settings.lag] @ self.leap if leaps else reached[:, : self.size])
            outcomes.append(reached[:, self.size :])
        lifted = torch.stack(states).float()
        running = lifted[..., :1].clamp(min=1e-3)
        reward, cost = (torch.stack(outcomes).float() / running[:-1]).unbind(-1)
        obs = lifted[1:, :, -self.inputs :] / running[1:] / self.normalizer.scale + self.normalizer.mean
        continuation = (running[1:] / running[:-1]).squeeze(-1).clamp(max=1)
        return Prediction(self.vectors.observations(obs), reward, cost.clamp(min=0), continuation)

    def _checked(self, observations: Any) -> Tensor:
        return self.vectors(checked_rows(self.spec, observations, self.operator.device))

    def _features(self, obs: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(obs[..., :1]), self.encoder(self.normalizer(obs))], -1)

    def _lifted(self, obs: Tensor) -> Tensor:
        # Slow features may leave out the reward, and the observation itself.
        standard, varies = self.normalizer(obs), self.outcome_normalizer.variance > 0
        return torch.cat([self._features(obs), self.outcomes(standard) * varies, standard], -1)

    def _with_actions(self, lifted: Tensor, actions: Tensor) -> Tensor:
        """Linear in this is one operator for each discrete action, or one that is affine in a continuous action."""
        chosen = self.action_head.features(self.action_head.to_choice(actions)).to(lifted.dtype)
        return torch.cat([lifted, (chosen.unsqueeze(2) * lifted.unsqueeze(1)).flatten(1)], 1)


def _ends(sequences: Tensors) -> Tensors:
    """Each sequence's first and last state. Termination is absorbing, and one that a time limit cuts is dropped."""
    same_episode = sequences["first"].cumsum(0) == sequences["first"][0]
    ended = (same_episode & ~sequences["goes_on"]).any(0)
    usable = ended | same_episode[-1]
    if distributed.largest(int(not usable.any()))[0]:
        raise InputError(f"the episodes are shorter than the lag of {len(same_episode)} steps; lower it")
    pairs = {name: sequences[name][0] for name in ("before", "outcomes")}
    pairs |= {"after": sequences["after"][-1], "goes_on": ~ended}
    return {name: values[usable] for name, values in pairs.items()}
