"""Skirmish's rules in torch: the reference, which runs on every device.

A state holds, for the allies and then the enemies: `position` [rows, units, 2], `health`, `cooldown`, the last
`action`, and `rally` [rows, units, 2], where the script heads while it sees no foe.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollhouse.engine.tensors import Tensors
from rollhouse.engine.triton_ops import triton_op
from rollhouse.envs.teams.particles import offsets
from rollhouse.envs.teams.units import ARENA, FIRST_ATTACK, HEADINGS, KINDS, START_RANGE, STOP, TICK, TICKS, Unit


class Combat:
    """The rules for one map. Methods take and return batches."""

    def __init__(self, allies: Sequence[Unit[float]], enemies: Sequence[Unit[float]], device: torch.device) -> None:
        self.allies, self.enemies, self.count = len(allies), len(enemies), len(allies) + len(enemies)
        self._stats = torch.tensor([*allies, *enemies], dtype=torch.float64, device=device).T.contiguous()
        self.units = Unit[Tensor](*self._stats)
        self._headings = torch.tensor(HEADINGS, dtype=torch.float64, device=device)
        self._index = index = torch.arange(self.count, device=device)
        hostile = index >= self.allies
        self._foes = hostile != hostile[:, None]
        self._others = index[:-1] + (index[:-1] >= index[: self.allies, None])
        # The action that attacks each unit. As in SMAX, the enemy counts its targets from the last.
        self._attack_on = FIRST_ATTACK + torch.where(hostile, index - self.allies, self.allies - 1 - index)
        self._last_action = FIRST_ATTACK - 1 + self._foes.sum(-1)
        self._kind_code = (self.units.kind[:, None] == torch.arange(KINDS, device=device)).double()
        self._camp = ARENA * torch.stack([0.25 + 0.5 * hostile, torch.full_like(self.units.kind, 0.5)], -1)

    def deploy(self, draws: Tensor) -> Tensors:
        """The first state, from `[rows, 2 * units]` uniform draws."""
        health = self.units.health.repeat(len(draws), 1)
        scattered = self._camp + START_RANGE * (2 * draws.double().unflatten(-1, (-1, 2)) - 1)
        position = _separate(scattered, health, self.units.radius)
        return {
            "position": position,
            "health": health,
            "cooldown": torch.zeros_like(health),
            "action": torch.full_like(health, STOP, dtype=torch.int64),
            "rally": ARENA - position,
        }

    def advance(self, state: Tensors, actions: Tensor, draws: Tensor) -> tuple[Tensors, Tensor, Tensor, Tensor]:
        """One step, from `[rows, 2 * units]` uniform draws: the state, the rewards, whether it is over, and won."""
        units, allies = self.units, self.allies
        choice, delay = draws.double().chunk(2, -1)
        position, health, cooldown = state["position"], state["health"], state["cooldown"]
        action = torch.cat([actions, self.script(state, choice)[:, allies:]], -1).masked_fill(health <= 0, STOP)
        stride = self._headings[action.clamp(max=STOP)] * (units.speed * TICK)[:, None]
        aim, reloaded = self.aim(action), units.cooldown + TICK * (3 * delay - 1)
        position, health, cooldown = fight(position, health, cooldown, aim, stride, reloaded, self._stats)
        survived, beaten = (health[:, :allies] > 0).any(-1), (health[:, allies:] <= 0).all(-1)
        won = survived & beaten
        reward = ((state["health"] - health) / units.health)[:, allies:].mean(-1) + won
        state = state | {"position": position, "health": health, "cooldown": cooldown, "action": action}
        return state, reward.float()[:, None].repeat(1, allies), beaten | ~survived, won

    def observe(self, state: Tensors) -> Tensor:
        position, health, allies = state["position"], state["health"], self.allies
        features, others = self._features(state), self._others
        relative = (position[:, others] - position[:, :allies, None]) / self.units.sight[:allies, None, None]
        visible = _within(position, health, self.units.sight)[:, self._index[:allies, None], others]
        obs = torch.cat([features[:, others, :1], relative, features[:, others, 3:]], -1) * visible.unsqueeze(-1)
        return torch.cat([obs.flatten(2), features[:, :allies, :3], features[:, :allies, 6:]], -1).float()

    def global_state(self, state: Tensors) -> Tensor:
        return self._features(state).flatten(1).float()

    def legal_actions(self, state: Tensors) -> Tensor:
        allies = self.allies
        alive = state["health"][:, :allies, None] > 0
        attacks = _within(state["position"], state["health"], self.units.reach)[:, :allies, allies:]
        return torch.cat([alive.expand(-1, -1, STOP), torch.ones_like(alive), attacks], -1)

    def script(self, state: Tensors, choice: Tensor) -> Tensor:
        """`[rows, units]`: the enemy's scripted actions, for every unit. `choice` holds a uniform draw for each."""
        distance, in_reach, visible = self._foes_around(state)
        kept = self.aim(state["action"]) & in_reach
        target = distance.masked_fill(~in_reach, torch.inf).masked_fill(kept, -1).argmin(-1)
        place = (choice * visible.sum(-1)).long()
        chased = (visible.cumsum(-1) > place.unsqueeze(-1)).long().argmax(-1)
        return self._engage(state, in_reach, target, visible, chased, state["rally"])

    def focus_fire(self, state: Tensors) -> Tensor:
        """Shoot the weakest foe in reach, else close on the nearest in sight, else on the other side's camp."""
        distance, in_reach, visible = self._foes_around(state)
        target = torch.where(in_reach, state["health"].unsqueeze(1), torch.inf).argmin(-1)
        chased = distance.masked_fill(~visible, torch.inf).argmin(-1)
        return self._engage(state, in_reach, target, visible, chased, ARENA - self._camp)

    def _engage(
        self, state: Tensors, in_reach: Tensor, target: Tensor, visible: Tensor, chased: Tensor, rally: Tensor
    ) -> Tensor:
        position = state["position"]
        goal = torch.where(visible.any(-1, keepdim=True), position.take_along_dim(chased.unsqueeze(-1), 1), rally)
        move = ((goal - position).unsqueeze(-2) * self._headings[:STOP]).sum(-1).argmax(-1)
        return torch.where(in_reach.any(-1), self._attack_on[target], move).masked_fill(state["health"] <= 0, STOP)

    def _foes_around(self, state: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        distance = offsets(state["position"], state["position"]).norm(dim=-1)
        foes = _both_alive(state["health"]) & self._foes
        return distance, foes & (distance < self.units.reach[:, None]), foes & (distance < self.units.sight[:, None])

    def aim(self, action: Tensor) -> Tensor:
        """`[rows, unit, target]`: whom each action attacks."""
        return (action.unsqueeze(-1) == self._attack_on) & self._foes

    def _features(self, state: Tensors) -> Tensor:
        """`[rows, units, OTHER_FEATURES]`, with positions as shares of the arena. The dead have zeros."""
        health, action = state["health"], state["action"]
        parts = [
            (health / self.units.health).unsqueeze(-1),
            (state["position"] / ARENA).clamp(0, 1),
            self._headings[action.clamp(max=STOP)],
            (action * (action >= FIRST_ATTACK) / self._last_action).unsqueeze(-1),
            (state["cooldown"] / self.units.cooldown).clamp(0, 1).unsqueeze(-1),
            self._kind_code.expand(len(health), -1, -1),
        ]
        return torch.cat(parts, -1) * (health > 0).unsqueeze(-1)


@triton_op("rollhouse.envs.teams.combat_triton:fight", lambda *given: [t.new_empty(t.shape) for t in given[:3]], 1e-9)
def fight(
    position: Tensor, health: Tensor, cooldown: Tensor, aim: Tensor, stride: Tensor, reloaded: Tensor, stats: Tensor
) -> list[Tensor]:
    """The position, health and cooldown after a step's ticks. `stats` has a row for each field of `Unit`."""
    units = Unit[Tensor](*stats)
    for _ in range(TICKS):
        shots = aim & _within(position, health, units.reach) & (cooldown <= 0).unsqueeze(-1)
        cooldown = torch.where(shots.any(-1), reloaded, cooldown - TICK)
        position = (position + stride * (health > 0).unsqueeze(-1)).clamp(0, ARENA)
        health = (health - (shots * units.damage[:, None]).sum(1)).clamp(min=0)
        health = health.masked_fill(((position <= 0) | (position >= ARENA)).any(-1), 0)
        position = _separate(position, health, units.radius)
    return [position, health, cooldown]


def _within(position: Tensor, health: Tensor, radius: Tensor) -> Tensor:
    """`[rows, unit, other]`: both live, and the other is nearer than the unit's `radius`."""
    return (offsets(position, position).norm(dim=-1) < radius[:, None]) & _both_alive(health)


def _separate(position: Tensor, health: Tensor, radius: Tensor) -> Tensor:
    """Move each living unit out of the others by half of each overlap."""
    towards = offsets(position, position)
    overlap = ((radius + radius[:, None]) / (towards.norm(dim=-1) + 1e-6) - 1).clamp(min=0) * _both_alive(health)
    return position - (towards * overlap.unsqueeze(-1)).sum(2) / 2


def _both_alive(health: Tensor) -> Tensor:
    alive = health > 0
    return alive.unsqueeze(-1) & alive.unsqueeze(-2)
