"""Unless docs/gpu.md excepts it, every agent and policy collects its rollouts with no read on the host."""

import pytest
import torch
from gpu_cases import every, exceptions, on
from learners import learner
from quick_runs import DREAMER, LLARP, MAZERO, REPLAY, default_env
from scripted_judges import corridor_reward
from tiny_models import tiny_model

import rollhouse
from rollhouse.agents.policies.settings import POLICIES
from rollhouse.api.registry import AGENTS, MODELS, agent_class
from rollhouse.engine.execution import Execution, executing
from rollhouse.engine.tensors import tree_map

CARTPOLE, PENDULUM, REARRANGE = "rollhouse/CartPole-v1", "rollhouse/Pendulum-v1", "LangRearrange-v0"
TOY, RELAY, TOLL = "toy_envs:Corridor", "toy_envs:Relay", "known_envs:Toll"
SHORT = {"max_episode_steps": 5}
APARTMENTS = SHORT | {"split": "new_scenes"}
EYES = {"vision": "pretrained:rearrange-eyes", "recurrent": True}
PLANNER = DREAMER | {"plan_iterations": 1}
FITTING = {"updates": 1, "minibatch_size": 2, "replay_size": 64, "warmup_steps": 0}
BERT = {"language_model": lambda: tiny_model("bert")}

# The agent, the env and its arguments, and the settings. A case is named after its agent, or after a flag.
CASES = {
    "ppo": ("ppo", PENDULUM, SHORT, {}),
    "ppo, team": ("ppo", RELAY, {}, {"recurrent": True}),
    "ppo, apartments": ("ppo", REARRANGE, APARTMENTS, EYES),
    "bc": ("bc", CARTPOLE, SHORT, {"updates": 1}),
    "bc, apartments": ("bc", REARRANGE, APARTMENTS, EYES | {"expert": "search", "updates": 1}),
    "llarp": ("llarp", CARTPOLE, SHORT, LLARP | {"imitation_steps": 18, "updates": 1}),
    "ppo-lag": ("ppo-lag", TOLL, {}, {"cost_limit": 2}),
    "safedreamer": ("safedreamer", TOLL, {}, DREAMER),
    "safedreamer, osrp": ("safedreamer", TOLL, {"continuous": True}, PLANNER | {"form": "osrp"}),
    "safedreamer, osrp-lag": ("safedreamer", TOLL, {"continuous": True}, PLANNER | {"form": "osrp-lag"}),
    "hasac": ("hasac", RELAY, {}, REPLAY),
    "hasac, discrete": ("hasac", "rollhouse/SpeakerListener-v0", SHORT, REPLAY),
    "mazero": ("mazero", "rollhouse/SpeakerListener-v0", {}, MAZERO | {"stacked_frames": 2, "simulations": 2}),
    "fedsarsa": ("fedsarsa", "rollhouse/ContinuousMDP-v0", SHORT, {"decay_steps": 4, "candidates": 4}),
    "fedsarsa, varied": ("fedsarsa", PENDULUM, SHORT, {"env": PENDULUM, "features": "fourier", "vary": {"g": [4, 9]}}),
    "motif": ("motif", "rollhouse/Corridor-v0", SHORT, {"reward": corridor_reward}),
    "rssm": ("rssm", PENDULUM, SHORT, FITTING | {"memory_size": 8, "latent_size": 2, "sequence_steps": 3}),
    "dpnets": ("dpnets", PENDULUM, SHORT, FITTING),
    "hard-constraint-moe": (
        "hard-constraint-moe",
        "rollhouse/BurgersControl-v0",
        {},
        FITTING | {"equation": "burgers"},
    ),
    "llcp": ("llcp", "rollhouse/Roundabout-v0", {}, FITTING),
    "bilevel": ("bilevel", "rollhouse/Detour-v0", SHORT, {"features": ("progress",), "trial_share": 0}),
    "--policy compact": ("ppo", TOY, {}, {}),
    "--policy transformer": ("ppo", CARTPOLE, SHORT, {"policy": "transformer", "context_steps": 4}),
    "--policy graph": ("ppo", "rollhouse/Evacuation-v0", {"agents": 4}, {"policy": "graph"}),
    "--policy llarp": ("ppo", TOY, {}, {"policy": "llarp", "language_model": tiny_model, "language_layers": 2}),
    "--policy named": ("ppo", TOY, {}, {"policy": "named", "language_model": tiny_model, "stray_words": 0.5}),
    "--policy tied": ("ppo", REARRANGE, APARTMENTS | {"rgb": False, "symbolic": True}, BERT | {"policy": "tied"}),
    "--policy goal": ("ppo", REARRANGE, APARTMENTS | {"rgb": False, "symbolic": True}, BERT | {"policy": "goal"}),
    "--policy module:Net": ("ppo", CARTPOLE, SHORT, {"policy": "own_networks:Net"}),
    "--language-model": ("ppo", TOY, {}, BERT),
    "--text-encoder recat": ("ppo", TOY, {}, {"text_encoder": "recat"}),
}
CASES |= {name: (name, default_env(name), SHORT, {}) for name in AGENTS if name not in CASES}
EXCEPTIONS = exceptions("Agent")
CAPTURABLE = [case for case in CASES if case not in EXCEPTIONS]
VARIANTS = [case for case in CAPTURABLE if "," in case]  # `meta` runs in Python, so `make test` takes each agent once
STEPS = 6


def build(case, device="cpu", steps=STEPS):
    agent, env, kwargs, settings = CASES[case]
    settings = {name: value() if callable(value) else value for name, value in settings.items()}
    settings |= {"epochs": 1} if hasattr(agent_class(agent).Config, "epochs") else {}
    env = rollhouse.make(env, 3, device, **kwargs)
    return learner(agent_class(agent), env, rollout_steps=steps, **settings)


def two_rollouts(case, device, execution):
    """The second follows an update, which the graph must see."""
    with executing(execution):
        agent, collector = build(case, device)
        first = tree_map(torch.clone, (rollout := collector.collect()).fields)
        agent.update(rollout, 0)
        return first, collector.collect().fields


def test_all_that_collects_rollouts_has_a_case():
    collecting = {name for name in AGENTS | MODELS if agent_class(name).needs_rollouts}
    assert CASES.keys() >= collecting | {f"--policy {name}" for name in POLICIES}


@on("cpu")
@every(sorted(EXCEPTIONS))
def test_a_documented_exception_runs_eagerly(case, device):
    with executing(Execution(rehearse=device == "cpu")):
        agent, collector = build(case, device, steps=2)
        assert not agent.policy.capturable and collector.collect()["reward"].device.type == device


@on("meta")
@every(CAPTURABLE, slow=VARIANTS)
def test_an_iteration_stays_on_the_device(case, device):
    agent, collector = build(case, device, steps=2)
    fields = (rollout := collector.collect()).fields
    assert agent.policy.capturable and agent.env.capturable
    assert {(part.device.type, *part.shape[:2]) for part in fields.values()} == {(device, 2, 3)}
    # A rehearsal can't tell a tensor that was left on the host, and `meta` can.
    is_captured = CASES[case][0] in AGENTS and getattr(agent.policy, "learns_in_fixed_shapes", True)
    for update in range(6 if is_captured else 0):
        logged = agent.update(rollout, 10**6 + update)
        assert all(value.device.type == device for value in logged.values() if torch.is_tensor(value))
        if any(name.startswith("loss/") for name in logged):  # past any warm-up
            break


@every(CAPTURABLE, slow=[case for case in CAPTURABLE if "apartments" in case])
def test_a_replayed_step_gives_the_eager_rollouts(case):
    replayed, eager = (two_rollouts(case, "cpu", Execution(graphs, rehearse=True)) for graphs in (True, False))
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
@every(CAPTURABLE)
def test_a_captured_graph_gives_the_eager_rollouts(case):
    captured, eager = (two_rollouts(case, "cuda", Execution(graphs)) for graphs in (True, False))
    torch.testing.assert_close(captured, eager, rtol=1e-2, atol=1e-2)
