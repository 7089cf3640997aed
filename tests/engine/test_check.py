from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_envs import Corridor, Relay

import rollhouse
from rollhouse.errors import EnvError, InputError


def broken(make=Corridor, capturable=False, **members):
    """A sound env behind a wrapper that has `members`."""
    env = type("Broken", (rollhouse.Wrapper,), members)(make(4))
    env.capturable = capturable
    return env


def changed(change, make=Corridor):
    return broken(make, transform=lambda self, step: replace(step, **change(step)))


def with_attributes(**attributes):
    env = broken()
    vars(env).update(attributes)
    return env


def drops(argument):
    return broken(reset=lambda self, **given: self.env.reset(**{k: v for k, v in given.items() if k != argument}))


def seeds_by_row(self, seed=None, **given):
    return self.env.reset(seed=int(seed.min()) if isinstance(seed, torch.Tensor) else seed, **given)


def runs_inactive_clocks(self, actions, active=None):
    step = self.env.step(actions, active)
    if active is not None:
        self.env._clock["elapsed"] += ~active
    return step


def overwrites_actions(self, actions, active=None):
    step = self.env.step(actions, active)
    actions += 1
    return step


def stepping(side_effect, **options):
    def step(self, actions, active=None):
        result = self.env.step(actions, active)
        return replace(result, reward=result.reward + 0 * side_effect(actions))

    return broken(step=step, **options)


def leaks_its_state(self):
    self.counter = getattr(self, "counter", torch.zeros(1))
    return self.env.state_dict() | {"counter": self.counter}


def counts_resets(self, **given):
    self.counter = getattr(self, "counter", torch.zeros(1)).add_(1)
    return self.env.reset(**given)


FAULTS = {
    "Sequence spaces": lambda: with_attributes(observation_space=spaces.Sequence(spaces.Discrete(2))),
    "not a torch.device": lambda: with_attributes(device="cpu"),
    "goes on past max_episode_steps": lambda: with_attributes(max_episode_steps=2),
    "a tuple, not a Step": lambda: broken(transform=lambda self, step: (step.obs, {})),
    r"reward has shape \(4, 1\)": lambda: changed(lambda s: {"reward": s.reward[:, None]}),
    "reward has dtype torch.float64": lambda: changed(lambda s: {"reward": s.reward.double()}),
    "reward holds NaN": lambda: changed(lambda s: {"reward": s.reward / s.reward}),
    "reward must be zero for reset": lambda: changed(lambda s: {"reward": s.reward + 1}),
    "cost is a ndarray": lambda: changed(lambda s: {"cost": s.cost.numpy()}),
    "both terminated and truncated": lambda: changed(lambda s: {"terminated": s.done}),
    "obs should be a dict with the keys": lambda: changed(lambda s: {"obs": s.obs["rgb"]}),
    r"obs\['cell'\] has values outside": lambda: changed(lambda s: {"obs": s.obs | {"cell": s.obs["cell"] + 5}}),
    r"obs\['order'\] has values outside": lambda: changed(lambda s: {"obs": s.obs | {"order": s.obs["order"] | 128}}),
    "no legal action": lambda: changed(lambda s: {"action_mask": s.action_mask & False}),
    "success is in some steps": lambda: changed(lambda s: {"success": s.success if s.done.any() else None}),
    r"extras\['task'\] is missing": lambda: changed(lambda s: {"extras": {}}),
    "final_obs is missing": lambda: changed(lambda s: {"final_obs": None}),
    r"final_obs\['\w+'\] differs": lambda: changed(lambda s: {"final_obs": s.obs}),
    "final_state differs": lambda: changed(lambda s: {"final_state": s.state}, Relay),
    "alive must be given": lambda: changed(lambda s: {"alive": None}, Relay),
    "seeding: .* same seed": lambda: drops("seed"),
    "seeding: .* another row": lambda: broken(reset=seeds_by_row),
    "reset by mask: .* outside the mask": lambda: drops("mask"),
    "tasks: ": lambda: drops("task"),
    "active subsets: .* inactive": lambda: broken(step=lambda self, actions, active=None: self.env.step(actions)),
    "active subsets: .* against a full step": lambda: broken(step=runs_inactive_clocks),
    "autoreset and final_obs": lambda: broken(autoreset=True),
    "writes to its actions": lambda: broken(step=overwrites_actions),
    "after load_state_dict": lambda: broken(load_state_dict=lambda self, state: None),
    "'counter' .* not a copy": lambda: broken(state_dict=leaks_its_state, reset=counts_resets),
    "global generator": lambda: stepping(lambda actions: np.random.rand()),
    "ZeroDivisionError": lambda: stepping(lambda actions: 1 / 0),
    r"rehearsal.*test_check.py:\d+: __bool__ reads": lambda: stepping(
        lambda actions: 1 if actions.sum() > 2 else 2, capturable=True
    ),
    r"test_check.py:\d+: nonzero waits": lambda: stepping(lambda actions: actions.nonzero().sum(), capturable=True),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(message):
    with pytest.raises(EnvError, match=f"Broken fails the check of .*{message}"):
        rollhouse.check(FAULTS[message]())


@pytest.mark.parametrize("make", [Corridor, Relay])
def test_sound_envs_pass_and_keep_their_settings(make):
    env = make(3)
    env.autoreset = False
    rollhouse.check(env)
    assert (env.autoreset, env.keep_final) == (False, True)


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [("CartPole-v1", {}), ("Blackjack-v1", {}), ("pettingzoo:mpe2.simple_speaker_listener_v4", {"max_cycles": 4})],
)
def test_outside_simulators_pass(env_id, kwargs):
    with rollhouse.make(env_id, num_envs=2, device="cpu", **kwargs) as env:
        rollhouse.check(env)


@pytest.mark.filterwarnings("ignore:the seed does not fix")
def test_nethack_passes_although_its_last_screen_lists_earlier_scores():
    with rollhouse.make("NetHackScore-v0", num_envs=3, device="cpu", workers=0, max_episode_steps=20) as env:
        rollhouse.check(env)


def test_a_last_view_that_the_seed_does_not_fix_is_a_warning():
    def shows_history(self, step):
        self.calls = getattr(self, "calls", 0) + 1
        if not self.autoreset:
            step.obs["rgb"][step.done] = self.calls % 251
        return step

    with pytest.warns(UserWarning, match=r"does not fix the final \['rgb'\]"):
        rollhouse.check(broken(transform=shows_history))


def test_it_says_what_it_could_not_check():
    env = broken(lambda count: rollhouse.make("rollhouse/Pendulum-v1", num_envs=1, device="cpu"))
    with pytest.warns(UserWarning, match="no episode ended in 10 steps"):
        rollhouse.check(env, max_steps=10)


def test_other_objects_are_refused():
    with pytest.raises(InputError, match="expected a batched env"):
        rollhouse.check("CartPole-v1")
