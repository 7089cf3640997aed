"""The CPU's kernels must never stand in for code that a user has changed."""

import pytest
import torch
from known_envs import Signal
from learners import learn, learner
from torch import nn
from user_agents import Contrary

from rollhouse.agents.policies.compact import CompactPolicy
from rollhouse.agents.ppo import agent as module
from rollhouse.agents.ppo.agent import PPO
from rollhouse.nn.actions import Categorical


def after_two_updates(change, monkeypatch, kernels=True):
    with monkeypatch.context() as patch:
        agent, collector = learner(PPO, Signal(8), epochs=1, learning_rate=0.01)
        agent.config.entropy_weight = 0.1
        change(agent, patch)
        if not kernels:
            patch.setattr(agent.kernels, "_fits", lambda: False)
        agent.kernels.review()
        learn(agent, collector, 2)
    return agent.optimizer.weights


def flipped(original):
    def changed(*args, **kwargs):
        first, *rest = original(*args, **kwargs)
        return -first, *rest

    return changed


def subclass(instance, **methods):
    instance.__class__ = type("Own", (type(instance),), methods)


CHANGES = {
    "a subclass's loss": lambda agent, _: setattr(agent, "__class__", Contrary),
    "a patched loss": lambda _, patch: patch.setattr(PPO, "loss", flipped(PPO.loss)),
    "an edited objective": lambda _, patch: patch.setattr(module, "clipped_surrogate", lambda new, *_: new.square()),
    "a policy's forward": lambda agent, _: subclass(agent.policy, forward=flipped(CompactPolicy.forward)),
    "a policy's value": lambda agent, _: subclass(agent.policy, value=lambda own, seen: own.critic(seen)[..., 0] + 1),
    "a head's score": lambda agent, _: subclass(agent.policy.head, score=flipped(Categorical.score)),
    "a hook": lambda agent, _: agent.policy.actor.register_forward_hook(lambda _, __, outputs: 50 * outputs),
    "a removed activation": lambda agent, _: agent.policy.trunk.pop(1),
    "another activation": lambda agent, _: agent.policy.critic.__setitem__(1, nn.ReLU()),
    "a setting": lambda agent, _: setattr(agent.config, "entropy_weight", -50.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect_as_it_does_without_kernels(change, monkeypatch):
    changed, plain = after_two_updates(change, monkeypatch), after_two_updates(lambda *_: None, monkeypatch)
    torch.testing.assert_close(changed, after_two_updates(change, monkeypatch, kernels=False), atol=1e-3, rtol=0)
    assert (changed - plain).abs().max() > 0.01


def test_the_kernels_leave_the_actor_alone_while_the_critic_warms_up():
    agent, collector = learner(PPO, Signal(8), critic_warmup_steps=1000)
    actor, critic = agent.policy.actor.weight.clone(), agent.policy.critic[0].weight.clone()
    learn(agent, collector, 2)
    assert agent.kernels.usable and agent.policy.actor.weight.equal(actor)
    assert not agent.policy.critic[0].weight.equal(critic)
