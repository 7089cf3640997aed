"""Heterogeneous-agent soft actor-critic (Liu et al., 2024), and the mirror-learning template around it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, distributions, nn

from rollhouse.agents.common.cooperative import CooperativeAgent, CooperativeConfig
from rollhouse.agents.hasac.cpu import Kernels
from rollhouse.agents.hasac.networks import (
    Actors,
    Critics,
    GumbelCategorical,
    SquashedGaussian,
    critic_inputs,
    inputs_of,
    mask_of,
)
from rollhouse.engine import distributed, random
from rollhouse.engine.agent import Decision, Rollout
from rollhouse.engine.capture import fused
from rollhouse.engine.config import setting
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.execution import DEFAULT_EXECUTION, executing
from rollhouse.engine.overrides import replaceable
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, on_host, prefixed, section, where_rows
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import resolve
from rollhouse.nn.actions import require_bounds
from rollhouse.nn.noise import PinkNoise
from rollhouse.nn.optim import FlatAdam, Rate
from rollhouse.nn.own import ENCODER_FIELDS
from rollhouse.nn.returns import n_step_returns
from rollhouse.nn.reward_scale import RewardScale
from rollhouse.nn.target_network import TargetNetwork

Distance = Callable[[distributions.Distribution, distributions.Distribution], Tensor]
READ_TOGETHER = 16  # minibatches
SMALL_TEAM = 3  # up to this many agents, each order of turns is one graph; beyond, each turn is
BACKTRACK, MAX_BACKTRACKS = 0.8, 30  # the line search back into an actor's trust region


@dataclass(kw_only=True)
class HASACConfig(CooperativeConfig):
    """The settings of `hasac`."""

    policy_fields = ("hidden_sizes", "normalize_observations", "image_size", *ENCODER_FIELDS)

    hidden_sizes: tuple[int, ...] = setting((256, 256), "The widths of each network's hidden layers.", low=1)
    normalize_observations: bool = setting(True, "Standardise vector observations by running statistics.")
    actor_learning_rate: float = setting(5e-4, "The actors' learning rate; learning-rate is the critics'.", low=0)
    return_steps: int = setting(1, "The n of the critics' n-step targets.", low=1)
    target_rate: float = setting(0.005, "tau: the Polyak coefficient of the target networks.", low=0, high=1)
    temperature: float = setting(1.0, "The initial entropy weight, alpha; if fixed, in units of reward.", low=0)
    tune_temperature: bool = setting(True, "Tune alpha for each agent, towards a target entropy.")
    temperature_learning_rate: float = setting(3e-4, "The learning rate of log alpha.", low=0)
    entropy_share: float = setting(
        0.0, "Discrete actions' target entropy, as a fraction of the most that the masks allow.", low=0, high=1
    )
    exploration_noise: Literal["white", "pink"] = setting("white", "pink correlates a Box's actions over time.")
    discrete_gradient: Literal["exact", "gumbel"] = setting("exact", "Sum over an agent's actions, or sample one.")
    critic_warmup_steps: int = setting(0, "Env steps in which only the critics learn.", low=0)
    actor_steps: int = setting(1, "Gradient steps in each actor's turn.", low=1)
    drift: str = setting("", "A penalty on leaving the old policy: kl, or module:function. '' for none.")
    drift_weight: float = setting(1.0, "The weight of the drift.", low=0)
    neighbourhood: str = setting("", "A trust region around the old policy: kl, or module:function. '' for none.")
    neighbourhood_radius: float = setting(0.01, "The largest mean distance from the old policy.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tune_temperature and not self.temperature:
            raise InputError("a temperature of 0 can't be tuned; add --no-tune-temperature, or start it higher")


def soft_target(rewards: Tensor, discount: Tensor, next_q: Tensor, log_prob: Tensor, temperature: Tensor) -> Tensor:
    """SAC's n-step soft Bellman target. The tensors are `[B]`, but for the scalar `temperature`."""
    return rewards + discount * (next_q - temperature * log_prob)


class HASAC(CooperativeAgent):
    """Soft actor-critic for a team with one reward: actors improve in turn, under central critics. Alone, it is SAC."""

    Config = HASACConfig
    config: HASACConfig
    policy: Actors
    checkpointed = (
        *("critics", "critic_optimizer", "targets", "actor_optimizers"),
        *("log_ratio", "temperature_optimizer", "target_entropy", "exploring", "noise"),
    )
    transient = ("old_actors",)  # each update copies them afresh

    @classmethod
    def build_policy(cls, config: HASACConfig, spec: EnvSpec) -> Actors:
        return Actors(spec, config.hidden_sizes, config.normalize_observations, config.image_size, config.own_encoder)

    @classmethod
    def check_spec(cls, spec: EnvSpec) -> None:
        super().check_spec(spec)
        for space in spec.action_spaces:
            require_bounds(space, cls.__name__)

    def __init__(self, config: HASACConfig, policy: Actors, env: BatchedEnv) -> None:
        super().__init__(config, policy, env, config.return_steps, RewardScale())
        shape = config.hidden_sizes, config.normalize_observations, config.image_size, config.own_encoder
        self.critics = Critics(EnvSpec.of(env), policy, *shape).to(env.device)
        self.critic_optimizer, self.targets = self.build_optimizer(self.critics), TargetNetwork(self.critics)
        self.actor_optimizers = _OptimizerList([self.build_optimizer(actor) for actor in policy.members])
        self.drift, self.distance = _distance("drift", config.drift), _distance("neighbourhood", config.neighbourhood)
        self.old_actors = [TargetNetwork(actor) for actor in policy.members if self.drift or self.distance]

        # One temperature for each actor, and a last one for the critics.
        entropies = [actor.head.target_entropy(config.entropy_share) for actor in policy.members]
        self.target_entropy = torch.tensor(entropies, device=env.device)
        self.log_ratio = nn.ParameterList([torch.zeros(len(entropies) + 1)]).to(env.device)
        self.temperature_optimizer = FlatAdam(self.log_ratio, 0, eps=1e-8)
        self.exploring = torch.tensor(config.warmup_steps > 0 and not config.init, device=env.device)
        self.noise: PinkNoise | None = None
        sizes = [actor.head.feature_size for actor in policy.members if isinstance(actor.head, SquashedGaussian)]
        if sizes and config.exploration_noise == "pink":
            self.noise = PinkNoise(self.keys(-1, env.num_envs), len(policy.members) * max(sizes))

        self.kernels = Kernels(self, HASAC)
        self._store, self._sample = self.captured(self.store), self.captured(self.sample)
        self._fit_critics, self._take_turn = self.captured(self.fit_critics), self.captured(self.take_turn)
        self._prepare_turns, self._tune = self.captured(self.prepare_turns), self.captured(self.tune_temperatures)
        self._metrics = self.captured(self.metrics)
        self._learn = self.captured(self.learn) if len(policy.members) <= SMALL_TEAM else self.learn

    def act(self, step: Step, memory: Tensors, key: Tensor) -> Decision:
        uniform = None if on_host(self.exploring) and not self.exploring else self.exploring
        noise = self.noise(random.fold(key, -2)).unflatten(1, (len(self._agents), -1)) if self.noise else None
        decision = self.policy.act(step, memory, key, False, uniform, noise)
        decision.record |= self._state_fields(step.state, step.action_mask, step.alive, len(key), "")
        return decision

    def observe(self, step: Step, decision: Decision) -> Tensors:
        """The next observation's fields. A final observation has no mask, so there every action counts as legal."""
        state, mask, alive = step.state, step.action_mask, step.alive
        if state is not None and step.final_state is not None:
            state = where_rows(step.done, step.final_state, state)
        if alive is not None and step.final_alive is not None:
            alive = where_rows(step.done, step.final_alive, alive)
        mask = None if mask is None else where_rows(step.done, torch.ones_like(mask), mask)
        batch = self._state_fields(state, mask, alive, len(step.reward), "next.")
        return prefixed("next.input", self.policy.prepare(step.next_obs)) | batch

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        config = self.config
        logged = self._store(rollout.fields)
        if not self.warmed_up(steps):
            return {**logged}
        self.exploring.fill_(False)
        if not config.updates:
            return {**logged}
        self.kernels.review()
        for old in self.old_actors:
            old.hard_update()
        learning_rates = [self.lr_factor(steps) * lr for lr in (config.learning_rate, config.actor_learning_rate)]
        for batch, order in zip(self._batches(steps), self._orders(steps), strict=True):
            results = self._learn(batch, *learning_rates, order=order if steps >= config.critic_warmup_steps else ())
        return {**logged, **self._metrics(results)}

    def learn(self, batch: Tensors, critic_lr: Rate, actor_lr: Rate, *, order: tuple[int, ...]) -> Tensors:
        """One gradient step for the critics and then, in `order`, for the actors. Returns results for `metrics`."""
        results = self._fit_critics(batch, critic_lr)
        if not order:
            return results
        # Update the actors in sequence; each best-responds to those already updated.
        features, actions = self._prepare_turns(batch, first=order[0])
        actions, entropies, keys = [*actions], {}, batch["actor_keys"]
        for agent in order:
            others = actions[:agent] + actions[agent + 1 :]
            actions[agent], entropies[agent], keys = self._take_turn(
                batch, features, others, keys, actor_lr, agent=agent, last=agent == order[-1]
            )
        return results | {"entropy": self._tune(batch, [entropies[agent] for agent in self._agents])}

    def temperatures(self) -> Tensor:
        """`[agents + 1]`: SAC's alpha for each actor and then for the critics, in units of scaled reward."""
        temperatures = self.config.temperature * self.log_ratio[0].detach().exp()
        return temperatures if self.config.tune_temperature else temperatures * self.reward_factor()

    def fit_critics(self, batch: Tensors, lr: Rate) -> Tensors:
        """One gradient step for the critics, and a Polyak update of the target networks."""
        target = self.critic_target(batch)
        loss = self._differentiate_critics(batch, target)
        self.critic_optimizer.step(lr)
        self.targets.polyak_update(tau=self.config.target_rate)
        return {"loss": loss, "target": target}

    @torch.no_grad()
    @fused
    def critic_target(self, batch: Tensors) -> Tensor:
        """`[B]`: the n-step return, bootstrapped by the target networks' soft value."""
        after, targets = section("next", batch), self.targets.network
        actions, log_probs = zip(
            *[self._sample_action(agent, after, batch["critic_keys"]) for agent in self._agents], strict=True
        )
        next_q, log_prob = self._min_q(targets, targets.encode(critic_inputs(after)), actions), torch.stack(log_probs)
        return soft_target(batch["rewards"], batch["discount"], next_q, log_prob.sum(0), self.temperatures()[-1])

    @fused
    def critic_loss(self, batch: Tensors, target: Tensor) -> Tensor:
        """The sum of the twin critics' mean squared errors against `target` `[B]`."""
        first, second = self.critics(self.critics.encode(critic_inputs(batch)), [batch["actions"]])
        return ((first - target).square() + (second - target).square()).mean()

    @torch.no_grad()
    @fused
    def prepare_turns(self, batch: Tensors, *, first: int) -> tuple[Tensor, list[Any]]:
        """The critics' features, and an action from each old policy but that of the `first` actor to be updated."""
        actions = [
            None if agent == first else self._sample_action(agent, batch, batch["actor_keys"])[0]
            for agent in self._agents
        ]
        return self.critics.encode(critic_inputs(batch)), actions

    def take_turn(
        self,
        batch: Tensors,
        features: Tensor,
        others: list[Tensor],
        keys: Tensor,
        lr: Rate,
        *,
        agent: int,
        last: bool,
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Improve one actor. Returns its new action (unless it is the `last`), its entropy, and the next keys."""
        for _ in range(self.config.actor_steps):
            keys, own_keys = self._next_keys(agent, keys)
            entropy = self._differentiate_actor(agent, batch, features, others, own_keys)
            self.actor_optimizers.members[agent].step(lr)
        with torch.no_grad():
            if self.distance:
                self._project(agent, batch, self.distance)
            return None if last else self._resample_action(agent, batch, keys), entropy, keys

    @fused
    def actor_loss(
        self, agent: int, batch: Tensors, features: Tensor, others: list[Tensor], keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The actor's loss against the `others`' actions, and its entropy, over the samples in which it acts."""
        head, mask, alive = self.policy.members[agent].head, mask_of(agent, batch), batch["acting"][:, agent]
        outputs = self._outputs(agent, batch)
        own, log_prob = head.sample(outputs, mask, keys)
        actions = [*others[:agent], own, *others[agent:]]
        if isinstance(head, GumbelCategorical) and self.config.discrete_gradient == "exact":
            with torch.no_grad():
                wide = [part.unsqueeze(1).expand(-1, head.input_size, -1) for part in (features, *actions)]
                wide[agent + 1] = head.alternatives(own)
                values = self._min_q(self.critics, wide[0], wide[1:])[:, head.columns]
            log_probs = head.logits(outputs, mask).log_softmax(-1)
            log_prob, value = ((log_probs.exp() * term).sum((-2, -1)) for term in (log_probs, values))
        else:
            value = self._min_q(self.critics, features, actions)
        loss = self.temperatures()[agent] * log_prob - value
        if self.drift:
            weight = self.config.drift_weight * self.reward_factor()
            loss = loss + weight * self._from_old(self.drift, agent, batch, outputs)
        # A batch in which the agent never acts says nothing of its entropy.
        entropy = torch.where(alive.any(), -_masked_mean(log_prob.detach(), alive), self.target_entropy[agent])
        return _masked_mean(loss, alive), entropy

    def tune_temperatures(self, batch: Tensors, entropies: list[Tensor]) -> Tensor:
        """Move each temperature towards its target entropy. Returns the actors' entropies as one tensor."""
        entropy = torch.stack(entropies)
        if self.config.tune_temperature:
            excess = entropy - self._target_entropies(batch)
            torch.cat([excess, excess.sum(0, keepdim=True)], out=self.temperature_optimizer.gradient)
            self.temperature_optimizer.step(self.config.temperature_learning_rate)
        return entropy

    @fused
    def metrics(self, results: Tensors) -> Tensors:
        """What to log of an update's last gradient step."""
        metrics = {"loss/value": results["loss"] / 2, "policy/value": results["target"].mean() / self.reward_factor()}
        if "entropy" in results:
            metrics["policy/entropy"] = results["entropy"].mean()
            metrics["policy/temperature"] = self.temperatures()[:-1].mean() / self.reward_factor()
        return metrics

    def store(self, fields: Tensors) -> Tensors:
        """Put a rollout in the replay buffer and in the statistics. Returns what to log."""
        reward, logged = self.team_reward(fields)
        kept = ("input.", "state.", "next.", "mask", "acting", "actions", "terminated", "truncated")
        fields = {name: fields[name] for name in fields if name.startswith(kept)} | {"reward": reward}
        self.replay.add(fields)
        self._update_statistics(fields)
        return logged

    @fused
    def sample(self, seed: int | Tensor, start: int | Tensor, *, count: int) -> Tensors:
        """`[count, B, ...]`: an update's minibatches from number `start`, each with the keys for its actions."""
        numbers = torch.arange(count, device=self.env.device) + start
        key, critic_key, actor_key = random.bits(random.fold(random.key(seed, self.env.device), numbers), 3).T
        indices, outcomes = (
            self.replay.draw(key, self.minibatch_size, self.window),
            ("reward", "terminated", "truncated"),
        )
        reward, terminated, truncated = self.replay.read(indices, outcomes).values()
        rewards, discount, last = n_step_returns(reward, terminated, truncated, self.config.gamma)
        later = [name for name in self.replay.fields if name.startswith("next.")]
        batch = self.replay.read(indices[0], [name for name in self.replay.fields if name not in (*later, *outcomes)])
        batch |= self.replay.read(indices.gather(0, last.unsqueeze(0))[0], later)
        batch["critic_keys"], batch["actor_keys"] = (
            random.bits(k, self.minibatch_size) for k in (critic_key, actor_key)
        )
        return batch | {"rewards": rewards * self.rewards.scale, "discount": discount}

    @replaceable
    def _differentiate_critics(self, batch: Tensors, target: Tensor) -> Tensor:
        loss = self.critic_loss(batch, target)
        self.critic_optimizer.differentiate(loss)
        return loss.detach()

    @replaceable
    def _differentiate_actor(
        self, agent: int, batch: Tensors, features: Tensor, others: list[Tensor], keys: Tensor
    ) -> Tensor:
        loss, entropy = self.actor_loss(agent, batch, features, others, keys)
        self.actor_optimizers.members[agent].differentiate(loss)
        return entropy

    @replaceable
    def _min_q(self, critics: Critics, features: Tensor, actions: Sequence[Tensor]) -> Tensor:
        return torch.minimum(*critics(features, actions))

    @replaceable
    def _outputs(self, agent: int, batch: Tensors) -> Tensor:
        return self.policy.members[agent](inputs_of(agent, batch))

    @replaceable
    def _choose(self, agent: int, batch: Tensors, keys: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy.members[agent].head.sample(self._outputs(agent, batch), mask_of(agent, batch), keys)

    def _sample_action(self, agent: int, batch: Tensors, keys: Tensor) -> tuple[Tensor, Tensor]:
        """An action's features and its log-probability; zeros where the agent has left."""
        (action, log_prob), alive = self._choose(agent, batch, random.fold(keys, agent)), batch["acting"][:, agent]
        return action * alive.unsqueeze(1), log_prob * alive

    @fused
    def _resample_action(self, agent: int, batch: Tensors, keys: Tensor) -> Tensor:
        return self._sample_action(agent, batch, random.fold(keys, -3))[0]

    @fused
    def _next_keys(self, agent: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        keys = random.fold(keys, -2)
        return keys, random.fold(keys, agent)

    @fused
    def _target_entropies(self, batch: Tensors) -> Tensor:
        """Masks lower the maximum entropy. A target above it can't be met, and alpha would grow without bound."""
        if "mask" not in batch or not self.config.entropy_share:
            return self.target_entropy
        targets = [*self.target_entropy]
        for agent, actor in enumerate(self.policy.members):
            if isinstance(actor.head, GumbelCategorical):
                alive, most = batch["acting"][:, agent], actor.head.max_entropy(batch["mask"][:, agent])
                targets[agent] = (self.config.entropy_share * _masked_mean(most, alive)).where(
                    alive.any(), targets[agent]
                )
        return torch.stack(targets)

    def _project(self, agent: int, batch: Tensors, distance: Distance) -> None:
        """Move the actor's weights back towards the old ones, until its policy lies in the neighbourhood."""
        actor, old = self.policy.members[agent], self.old_actors[agent].network
        for attempt in range(MAX_BACKTRACKS + 1):
            outside = ~(
                distributed.average(self._mean_distance(distance, agent, batch)) <= self.config.neighbourhood_radius
            )
            if on_host(outside) and not outside:
                return
            share = outside * (1 - BACKTRACK if attempt < MAX_BACKTRACKS else 1.0)
            for weights, old_weights in zip(actor.parameters(), old.parameters(), strict=True):
                weights.lerp_(old_weights, share)

    @fused
    def _mean_distance(self, distance: Distance, agent: int, batch: Tensors) -> Tensor:
        return _masked_mean(
            self._from_old(distance, agent, batch, self._outputs(agent, batch)), batch["acting"][:, agent]
        )

    def _from_old(self, distance: Distance, agent: int, batch: Tensors, outputs: Tensor) -> Tensor:
        head, mask = self.policy.members[agent].head, mask_of(agent, batch)
        old_outputs = self.old_actors[agent].network(inputs_of(agent, batch))
        return distance(head.distribution(outputs, mask), head.distribution(old_outputs, mask))

    def _state_fields(
        self, state: Tensor | None, mask: Tensor | None, alive: Tensor | None, rows: int, prefix: str
    ) -> Tensors:
        batch = {} if state is None else prefixed("state", self.critics.encoder.prepare(state))
        batch |= {} if mask is None else {"mask": self.policy.with_agent_axis(mask)}
        if alive is None:
            alive = torch.ones(rows, len(self._agents), dtype=torch.bool, device=self.env.device)
        batch["acting"] = alive
        return {prefix + name: values for name, values in batch.items()}

    @fused
    def _update_statistics(self, fields: Tensors) -> None:
        flat = {name: values.flatten(0, 1) for name, values in fields.items()}
        self.critics.encoder.update_statistics(critic_inputs(flat))
        for agent, actor in enumerate(self.policy.members):
            actor.encoder.update_statistics(inputs_of(agent, flat), flat["acting"][:, agent])

    def _batches(self, steps: int) -> Iterator[Tensors]:
        """Small ones are read several at a time, which costs little more than one."""
        encoder = self.policy.members[0].encoder
        together = 1 if self.critics.encoder.images or encoder.images or encoder.own else READ_TOGETHER
        for start in range(0, self.config.updates, together):
            batches = self._sample(self.seed_at(steps), start, count=min(together, self.config.updates - start))
            parts = [values.unbind() for values in batches.values()]
            yield from (dict(zip(batches, batch, strict=True)) for batch in zip(*parts, strict=True))

    def _orders(self, steps: int) -> list[tuple[int, ...]]:
        """The order of turns in each gradient step. It is drawn on the host, and is the same in every process."""
        key = torch.from_numpy(np.array(random.derive_seed(self.config.seed, "order", steps)))
        with executing(DEFAULT_EXECUTION):  # a rehearsal would take this key for the device's
            orders = random.permutation(random.bits(key, self.config.updates), len(self.policy.members))
        return [*map(tuple, orders.tolist())]

    @property
    def _agents(self) -> range:
        return range(len(self.policy.members))


class _OptimizerList:
    """Optimisers that a checkpoint holds as one."""

    def __init__(self, members: list[FlatAdam]) -> None:
        self.members = members

    def state_dict(self) -> Tensors:
        parts = (prefixed(str(index), member.state_dict()) for index, member in enumerate(self.members))
        return {name: tensor for part in parts for name, tensor in part.items()}

    def load_state_dict(self, state: Tensors) -> None:
        for index, member in enumerate(self.members):
            member.load_state_dict(section(str(index), state))


def _masked_mean(values: Tensor, alive: Tensor) -> Tensor:
    return (values * alive).sum() / alive.sum().clamp(min=1)


def _distance(kind: str, name: str) -> Distance | None:
    if name and name != "kl" and ":" not in name:
        raise unknown_name(kind, name, ("kl", "module:function"))
    return distributions.kl_divergence if name == "kl" else resolve(name) if name else None
