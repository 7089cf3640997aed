"""Every wrapper meets the contract. Unless docs/gpu.md excepts it, it steps with no read on the host."""

from functools import cache

import pytest
from gpu_cases import assert_steps_on_meta, every, exceptions, on
from lamps import LAMP
from scripted_judges import corridor_reward

import rollhouse
from rollhouse.envs.rearrange import export_boxes
from rollhouse.envs.wrappers import WRAPPERS, wrap

TOY, TEAM, DETOUR = "toy_envs:Corridor", "rollhouse/Evacuation-v0", "rollhouse/Detour-v0"
REARRANGE = "LangRearrange-v0"
ENV_KWARGS = {REARRANGE: {"families": "move", "resolution": 16}, TEAM: {"agents": 4}}
BRIEF = {"steps": 1, "num_envs": 2, "rollout_steps": 1, "minibatch_size": 2, "eval_episodes": 0, "progress": False}

# For each wrapper, an env and what to apply to it. {} stands for the folder of the wrapper's model.
CASES = {
    "action-repeat": (TOY, ["action-repeat:2"]),
    "action-scale": ("rollhouse/Pendulum-v1", ["action-scale:0.5"]),
    "atop": (LAMP, ["atop:{}"]),
    "bad-links": (TEAM, ["noise:0.5,key=features", "bad-links"]),
    "bilevel": (DETOUR, ["bilevel:{}"]),
    "blank": (TOY, ["blank"]),
    "blur": (LAMP, ["blur"]),
    "c3": (REARRANGE, ["c3:{}"]),
    "clip-reward": ("rollhouse/Pendulum-v1", ["clip-reward"]),
    "fgsm": (LAMP, ["fgsm"]),
    "flatten": (TEAM, ["flatten"]),
    "fog": (LAMP, ["fog"]),
    "fps": (LAMP, ["fps:{},mask=0.2,steps=1,particles=2,runs=2"]),
    "frame-stack": (TOY, ["frame-stack:2", "action-repeat:2", "frame-stack:2"]),
    "good-at": (TEAM, ["good-at:{}"]),
    "idempotent-codec": (LAMP, ["idempotent-codec:{}"]),
    "lgpl": (LAMP, ["lgpl:{},slots=3,threshold=0"]),
    "link-pgd": (TEAM, ["link-pgd:steps=1"]),
    "mask": (LAMP, ["mask"]),
    "measure": (DETOUR, ["measure:progress:mean", "action-repeat:2"]),
    "motif": ("rollhouse/Corridor-v0", ["motif:{},count_exponent=1"]),
    "noise": (TOY, ["noise"]),
    "occlusion": (LAMP, ["occlusion"]),
    "pac-fno": (LAMP, ["resize:20", "pac-fno:{}"]),
    "pgd": (LAMP, ["pgd:steps=2"]),
    "pixels": (LAMP, ["frame-stack:2", "pixels"]),
    "recat": (REARRANGE, ["recat:{}"]),
    "resize": (LAMP, ["resize:24,width=20"]),
    "select-task": ("rollhouse/CartPole-v1", ["task-sequence:tasks=3", "select-task:2"]),
    "shaping": (DETOUR, ["shaping:progress=2,decoy=-1"]),
    "task-sequence": ("rollhouse/CartPole-v1", ["task-sequence:size=12"]),
    "text-as-bytes": (TOY, ["text-as-bytes"]),
}
EXCEPTIONS = exceptions("Wrapper")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrapped")

    @cache
    def player(env):
        settings = {"env_kwargs": ENV_KWARGS.get(env, {}), "hidden_sizes": [8], "updates": 1}
        return rollhouse.train("bc", env, out=tmp_path_factory.mktemp("player"), **BRIEF | settings).path

    def fit(name, env, **settings):
        return rollhouse.fit(name, env, env_kwargs=ENV_KWARGS.get(env, {}), out=root / name, **BRIEF | settings).path

    models = {
        "atop": lambda: fit("atop", LAMP, run=player(LAMP), states=20, width=2),
        "bilevel": lambda: fit("bilevel", DETOUR, features=["progress"], rollout_steps=2, trial_share=0),
        "c3": lambda: fit("c3", REARRANGE, episodes=20),
        "fps": lambda: fit("prior", LAMP, frames=2, widths=[8]),
        "good-at": lambda: fit("good-at", TEAM, run=player(TEAM), states=40, detectors=2, attack_steps=2, budget=1.0),
        "idempotent-codec": lambda: fit("idempotent-codec", LAMP, frames=2, width=2, latents=2),
        "lgpl": lambda: fit("lgpl", LAMP, target=export_boxes(root / "boxes", 2, apartments=[1]) / "whole.json"),
        "motif": corridor_reward,
        "pac-fno": lambda: fit("pac-fno", LAMP, run=player(LAMP), states=20),
        "recat": lambda: fit("recat", REARRANGE, episodes=20, text_size=8),
    }
    model = cache(lambda case: models.get(case, str)())

    def wrapped(case, device):
        name, specs = CASES[case]
        env = rollhouse.make(name, 2, device, max_episode_steps=3, **ENV_KWARGS.get(name, {}))
        aimed = rollhouse.load(player(name), device=device) if hasattr(WRAPPERS[case], "aim") else None
        return wrap(env, [spec.format(model(case)) for spec in specs], aimed)

    return wrapped


def test_every_wrapper_has_a_case_and_every_exception_is_a_wrapper():
    assert CASES.keys() == WRAPPERS.keys() >= EXCEPTIONS


@every([case for case in CASES if case not in EXCEPTIONS])
def test_it_steps_on_meta(build, case):
    assert_steps_on_meta(build(case, "meta"))


@on("cpu")
@every(CASES, slow=["fps"])
def test_it_meets_the_contract_and_traces_unless_excepted(build, case, device):
    rollhouse.check(env := build(case, device))
    assert env.capturable == (case not in EXCEPTIONS)
