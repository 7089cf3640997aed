"""Heterogeneous-agent soft actor-critic (Liu et al., 2024), and the mirror-learning template around it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, distributions, nn

from rollhouse.agents.hasac import passes
from rollhouse.agents.hasac.networks import Actors, Critics, GumbelCategorical, of_agent
from rollhouse.agents.off_policy import OffPolicyAgent, OffPolicyConfig
from rollhouse.engine import distributed, random
from rollhouse.engine.agent import Decision, Rollout
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.evaluator import per_env
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, on_host, prefixed, section, where_rows
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import resolve
from rollhouse.nn.actions import require_bounds
from rollhouse.nn.optim import FlatAdam
from rollhouse.nn.returns import multi_step_returns
from rollhouse.nn.trailing import Trailing
from rollhouse.runs.config import setting

Distance = Callable[[distributions.Distribution, distributions.Distribution], Tensor]
READ_TOGETHER = 16  # minibatches
RETREAT, MOST_RETREATS = 0.8, 30  # how an actor that has left its neighbourhood is drawn back


@dataclass(kw_only=True)
class HASACConfig(OffPolicyConfig):
    policy_fields = ("hidden_sizes", "normalize_observations", "image_size")

    hidden_sizes: tuple[int, ...] = setting((256, 256), "The widths of each network's hidden layers.", low=1)
    normalize_observations: bool = setting(True, "Standardise vector observations by running statistics.")
    actor_learning_rate: float = setting(5e-4, "The actors' step size; learning-rate is the critics'.", low=0)
    return_steps: int = setting(1, "Rewards summed before the critics' target bootstraps.", low=1)
    target_rate: float = setting(0.005, "How far the target critics move at each gradient step.", low=0, high=1)
    temperature: float = setting(1.0, "The weight of entropy, or where its tuning starts.", low=0)
    tune_temperature: bool = setting(True, "Tune it for each agent, towards a target entropy.")
    temperature_learning_rate: float = setting(3e-4, "The step size of its logarithm.", low=0)
    entropy_share: float = setting(0.0, "A discrete agent's target entropy, as a share of the most.", low=0, high=1)
    discrete_gradient: Literal["exact", "gumbel"] = setting("exact", "Sum over an agent's actions, or sample one.")
    critic_warmup_steps: int = setting(0, "Env steps in which only the critics learn.", low=0)
    actor_steps: int = setting(1, "Gradient steps in each actor's turn.", low=1)
    drift: str = setting("", "A penalty on leaving the old policy: kl, or module:function. '' for none.")
    drift_weight: float = setting(1.0, "The weight of the drift.", low=0)
    neighbourhood: str = setting("", "A limit on leaving the old policy: kl, or module:function. '' for none.")
    neighbourhood_radius: float = setting(0.01, "The largest mean distance from the old policy.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tune_temperature and not self.temperature:
            raise InputError("a temperature of 0 can't be tuned; add --no-tune-temperature, or start it higher")


def soft_target(rewards: Tensor, discount: Tensor, next_value: Tensor, log_prob: Tensor, temperature: Tensor) -> Tensor:
    return rewards + discount * (next_value - temperature * log_prob)


class HASAC(OffPolicyAgent):
    """Soft actor-critic for a team with one reward: actors improve in turn, under central critics. Alone, it is SAC."""

    Config = HASACConfig
    config: HASACConfig
    policy: Actors
    supports_teams = True

    @classmethod
    def build_policy(cls, config: HASACConfig, spec: EnvSpec) -> Actors:
        return Actors(spec, config.hidden_sizes, config.normalize_observations, config.image_size)

    @classmethod
    def check_spec(cls, spec: EnvSpec) -> None:
        super().check_spec(spec)
        for space in spec.team.action_spaces if spec.team else [spec.action_space]:
            require_bounds(space, cls.__name__)

    def __init__(self, config: HASACConfig, policy: Actors, env: BatchedEnv) -> None:
        super().__init__(config, policy, env, config.return_steps)
        shape = config.hidden_sizes, config.normalize_observations, config.image_size
        self.critics = Critics(EnvSpec.of(env), policy, *shape).to(env.device)
        self.critic_optimizer, self.targets = self.build_optimizer(self.critics), Trailing(self.critics)
        self.actor_optimizers = _Several([self.build_optimizer(actor) for actor in policy.members])
        self.critic_passes = passes.of_critics(self.critics, self.critic_optimizer)
        self.target_passes = passes.of_critics(self.targets.network)
        self.actor_passes = list(map(passes.of_actor, policy.members, self.actor_optimizers.members))
        self.drift, self.distance = _distance("drift", config.drift), _distance("neighbourhood", config.neighbourhood)
        self.turns = {} if self.drift else passes.gaussian_turns(self.actor_passes, self.critic_passes)
        self.old_actors = [Trailing(actor) for actor in policy.members if self.drift or self.distance]

        # One temperature for each actor, and a last one for the critics.
        entropies = [actor.head.target_entropy(config.entropy_share) for actor in policy.members]
        self.target_entropy = torch.tensor(entropies, device=env.device)
        self.log_ratio = nn.ParameterList([torch.zeros(len(entropies) + 1)]).to(env.device)
        self.temperature_optimizer = FlatAdam(self.log_ratio, 0, eps=1e-8)
        self.exploring = torch.tensor(config.warmup_steps > 0 and not config.init, device=env.device)

    def act(self, step: Step, memory: Tensors, key: Tensor) -> Decision:
        uniform = None if on_host(self.exploring) and not self.exploring else self.exploring
        decision = self.policy.act(step, memory, key, False, uniform)
        decision.record |= self._view(step.state, step.action_mask, step.alive, len(key), "")
        return decision

    def observe(self, step: Step, decision: Decision) -> Tensors:
        """What the action led to. An episode's last view has no mask, so there every action counts as legal."""
        state, mask, alive = step.state, step.action_mask, step.alive
        if state is not None and step.final_state is not None:
            state = where_rows(step.done, step.final_state, state)
        if alive is not None and step.final_alive is not None:
            alive = where_rows(step.done, step.final_alive, alive)
        mask = None if mask is None else where_rows(step.done, torch.ones_like(mask), mask)
        view = self._view(state, mask, alive, len(step.reward), "next.")
        return prefixed("next.input", self.policy.prepare(step.next_obs)) | view

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        config = self.config
        self._store(rollout.fields)
        if not self.warmed_up(steps):
            return {}
        self.exploring.fill_(False)
        for old in self.old_actors:
            old.follow()
        factor, metrics = self.rate_factor(steps), {}
        # Every process must take the agents in the same order.
        order_key = torch.tensor(random.derive_seed(config.seed, "order", steps))
        orders = random.permutation(random.bits(order_key, config.updates), len(self.policy.members)).tolist()
        sample_keys, *keys = random.bits(self.keys(steps, config.updates), 3).T
        for batch, critic_key, actor_key, order in zip(self._batches(sample_keys), *keys, orders, strict=True):
            temperatures = self.temperatures()
            metrics = self.fit_critics(batch, temperatures[-1], critic_key, factor * config.learning_rate)
            if steps >= config.critic_warmup_steps:
                entropy = self.improve(batch, order, temperatures, actor_key, factor * config.actor_learning_rate)
                self._tune(entropy)
                metrics |= {"policy/entropy": entropy.mean(), "policy/temperature": temperatures[:-1].mean()}
            self.targets.follow(config.target_rate)
        return {**metrics}

    def temperatures(self) -> Tensor:
        return self.config.temperature * self.log_ratio[0].detach().exp()

    def fit_critics(self, batch: Tensors, temperature: Tensor, key: Tensor, learning_rate: float) -> Tensors:
        with torch.no_grad():
            after, targets = section("next", batch), self.targets.network
            keys = random.bits(key, len(batch["actions"]))
            actions, log_probs = zip(*(self._draw(agent, after, keys) for agent in self._agents), strict=True)
            next_value = self.target_passes.lower(targets.encode(_central(after)), actions)
            log_prob = torch.stack(log_probs).sum(0)
            target = soft_target(batch["rewards"], batch["discount"], next_value, log_prob, temperature)
        loss = self.critic_passes.differentiate(self.critics.encode(_central(batch)), batch["actions"], target)
        self.critic_optimizer.step(learning_rate)
        return {"loss/value": loss / 2, "policy/value": target.mean()}

    def improve(self, batch: Tensors, order: list[int], temperatures: Tensor, key: Tensor, rate: float) -> Tensor:
        """Each actor in turn answers the new policies of those before it, and the old ones of those after.

        Returns each actor's entropy.
        """
        keys = random.bits(key, len(batch["actions"]))
        with torch.no_grad():
            features = self.critics.encode(_central(batch))
            actions = {agent: self._draw(agent, batch, keys)[0] for agent in order[1:]}
        entropies = {}
        for agent in order:
            for _ in range(self.config.actor_steps):
                keys = random.fold(keys, -2)
                entropies[agent] = self._actor_gradient(agent, batch, features, actions, temperatures[agent], keys)
                self.actor_optimizers.members[agent].step(rate)
            with torch.no_grad():
                if self.distance:
                    self._stay_near(agent, batch, self.distance)
                if agent != order[-1]:
                    actions[agent] = self._draw(agent, batch, random.fold(keys, -3))[0]
        return torch.stack([entropies[agent] for agent in self._agents])

    def _actor_gradient(
        self, agent: int, batch: Tensors, features: Tensor, others: dict[int, Tensor], temperature: Tensor, keys: Tensor
    ) -> Tensor:
        """Give the actor's optimiser its gradient, and return its entropy."""
        alive, keys = batch["acting"][:, agent], random.fold(keys, agent)
        if agent in self.turns:
            inputs = of_agent(agent, section("input", batch))
            entropy = self.turns[agent].differentiate(inputs, features, others, float(temperature), keys, alive)
            return self.target_entropy[agent] if entropy is None else entropy
        outputs, mask = self._outputs(agent, batch)
        loss, log_prob = self._actor_loss(agent, outputs, mask, features, others, temperature, keys)
        if self.drift:
            loss = loss + self.config.drift_weight * self._from_old(self.drift, agent, batch, outputs)
        self.actor_passes[agent].differentiate(_mean(loss, alive), outputs)
        # A batch in which the agent never acts says nothing of its entropy.
        return torch.where(alive.any(), -_mean(log_prob.detach(), alive), self.target_entropy[agent])

    def _actor_loss(
        self,
        agent: int,
        outputs: Tensor,
        mask: Tensor | None,
        features: Tensor,
        others: dict[int, Tensor],
        temperature: Tensor,
        keys: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Each sample's loss and log-probability."""
        head = self.policy.members[agent].head
        own, log_prob = head.sample(outputs, mask, keys)
        actions = [own if index == agent else others[index] for index in self._agents]
        if isinstance(head, GumbelCategorical) and self.config.discrete_gradient == "exact":
            with torch.no_grad():
                wide = [part.unsqueeze(1).expand(-1, head.input_size, -1) for part in (features, *actions)]
                wide[agent + 1] = head.alternatives(own)
                values = self.critic_passes.lower(wide[0], wide[1:])[:, head.columns]
            log_probs = head.logits(outputs, mask).log_softmax(-1)
            log_prob, value = ((log_probs.exp() * term).sum((-2, -1)) for term in (log_probs, values))
        else:
            value = self.critic_passes.lower(features, actions)
        return temperature * log_prob - value, log_prob

    def _stay_near(self, agent: int, batch: Tensors, distance: Distance) -> None:
        """Move the actor's weights back towards the old ones, until its policy lies in the neighbourhood."""
        actor, old = self.policy.members[agent], self.old_actors[agent].network
        for retreat in range(MOST_RETREATS + 1):
            gap = self._from_old(distance, agent, batch, self._outputs(agent, batch)[0])
            if distributed.average(_mean(gap, batch["acting"][:, agent])) <= self.config.neighbourhood_radius:
                return
            for weights, old_weights in zip(actor.parameters(), old.parameters(), strict=True):
                weights.lerp_(old_weights, 1 - RETREAT if retreat < MOST_RETREATS else 1.0)

    def _from_old(self, distance: Distance, agent: int, batch: Tensors, outputs: Tensor) -> Tensor:
        head, (old_outputs, mask) = self.policy.members[agent].head, self._outputs(agent, batch, old=True)
        return distance(head.distribution(outputs, mask), head.distribution(old_outputs, mask))

    def _tune(self, entropy: Tensor) -> None:
        if self.config.tune_temperature:
            excess = entropy - self.target_entropy
            torch.cat([excess, excess.sum(0, keepdim=True)], out=self.temperature_optimizer.gradient)
            self.temperature_optimizer.step(self.config.temperature_learning_rate)

    def _outputs(self, agent: int, view: Tensors, old: bool = False) -> tuple[Tensor, Tensor | None]:
        actor = self.old_actors[agent].network if old else self.actor_passes[agent].outputs
        return actor(of_agent(agent, section("input", view))), view["mask"][:, agent] if "mask" in view else None

    def _draw(self, agent: int, view: Tensors, keys: Tensor) -> tuple[Tensor, Tensor]:
        """An action's features and its log-probability; zeros where the agent has left."""
        action, log_prob = self.policy.members[agent].head.sample(*self._outputs(agent, view), random.fold(keys, agent))
        alive = view["acting"][:, agent]
        return action * alive.unsqueeze(1), log_prob * alive

    def _view(self, state: Tensor | None, mask: Tensor | None, alive: Tensor | None, rows: int, prefix: str) -> Tensors:
        view = {} if state is None else prefixed("state", self.critics.encoder.prepare(state))
        view |= {} if mask is None else {"mask": self.policy.with_agent_axis(mask)}
        view["acting"] = torch.ones(rows, 1, dtype=torch.bool, device=self.env.device) if alive is None else alive
        return {prefix + name: values for name, values in view.items()}

    def _store(self, fields: Tensors) -> None:
        kept = ("input.", "state.", "next.", "mask", "acting", "actions", "terminated", "truncated")
        fields = {name: fields[name] for name in fields if name.startswith(kept)} | {
            "reward": per_env(fields["reward"], 2)
        }
        self.replay.add(fields)
        flat = {name: values.flatten(0, 1) for name, values in fields.items()}
        self.critics.encoder.update_statistics(_central(flat))
        for agent, actor in enumerate(self.policy.members):
            actor.encoder.update_statistics(of_agent(agent, section("input", flat)), flat["acting"][:, agent])

    def _batches(self, keys: Tensor) -> Iterator[Tensors]:
        """One for each key. Small ones are read several at a time, which costs little more than one."""
        together = 1 if self.critics.encoder.images or self.policy.members[0].encoder.images else READ_TOGETHER
        for start in range(0, len(keys), together):
            parts = {name: values.unbind() for name, values in self._sample(keys[start : start + together]).items()}
            yield from (dict(zip(parts, batch, strict=True)) for batch in zip(*parts.values(), strict=True))

    def _sample(self, key: Tensor) -> Tensors:
        cells, outcomes = self.replay.draw(key, self.minibatch_size, self.window), ("reward", "terminated", "truncated")
        reward, terminated, truncated = self.replay.read(cells, outcomes).values()
        rewards, discount, last = multi_step_returns(reward, terminated, truncated, self.config.gamma)
        later = [name for name in self.replay.fields if name.startswith("next.")]
        batch = self.replay.read(cells[0], (name for name in self.replay.fields if name not in (*later, *outcomes)))
        batch |= self.replay.read(cells.gather(0, last.unsqueeze(0))[0], later)
        return batch | {"rewards": rewards, "discount": discount}

    @property
    def _agents(self) -> range:
        return range(len(self.policy.members))


class _Several:
    """Optimisers that a checkpoint holds as one."""

    def __init__(self, members: list[FlatAdam]) -> None:
        self.members = members

    def state_dict(self) -> Tensors:
        parts = (prefixed(str(index), member.state_dict()) for index, member in enumerate(self.members))
        return {name: tensor for part in parts for name, tensor in part.items()}

    def load_state_dict(self, state: Tensors) -> None:
        for index, member in enumerate(self.members):
            member.load_state_dict(section(str(index), state))


def _central(view: Tensors) -> Tensors:
    return section("state", view) or section("input", view)


def _mean(values: Tensor, alive: Tensor) -> Tensor:
    return (values * alive).sum() / alive.sum().clamp(min=1)


def _distance(kind: str, name: str) -> Distance | None:
    if name and name != "kl" and ":" not in name:
        raise unknown_name(kind, name, ("kl", "module:function"))
    return distributions.kl_divergence if name == "kl" else resolve(name) if name else None
