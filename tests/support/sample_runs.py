"""A tiny run of each agent and each fitter, and what it computes. A name is AGENT, or AGENT+WHAT."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from lamps import LAMP
from PIL import Image
from scripted_judges import corridor_preferences
from tiny_models import tiny_model

import rollhouse
from rollhouse.api.registry import MODELS
from rollhouse.data.coco import coco_document
from rollhouse.data.codecs.frames import open_codec
from rollhouse.engine.spaces import as_dict
from rollhouse.envs.rearrange import save_tasks
from rollhouse.envs.rearrange.tasks.families import arranged, on
from rollhouse.envs.rearrange.tasks.task import Task
from rollhouse.envs.wrappers import wrap
from rollhouse.llm_bridges.goals import GoalAdapter
from rollhouse.llm_bridges.preferences import RewardModel
from rollhouse.runs.directory import Run
from rollhouse.world_models.diffusion import CameraLink, load_prior

RUN, STEPS, STRIDE, ROWS = "run", 32, 16, 4

COMMON = {"num_envs": 2, "rollout_steps": 8, "steps": STEPS, "minibatch_size": 4, "eval_episodes": 0, "device": "cpu"}
NARROW = {"hidden_sizes": [4]}
REPLAY = {"updates": 2, "warmup_steps": 0, "replay_size": 32}
RSSM = NARROW | REPLAY | {"memory_size": 4, "latent_size": 2, "sequence_steps": 3, "bins": 7, "open_loop_steps": 1}
TEXT = {"env": "LangRearrange-v0", "env_kwargs": {"rgb": False, "tasks": "tasks.jsonl"}}
FRAMES = {"env": LAMP, "frames": 20}
WATCHING = {"run": "player", "states": 20}
CARTPOLE = {"env": "rollhouse/CartPole-v1", "env_kwargs": {"max_episode_steps": 6}}
EVACUATION = "rollhouse/Evacuation-v0"

SETTINGS = {
    "ppo": NARROW | CARTPOLE | {"eval_episodes": 2},
    "ppo+sequence": NARROW
    | {"env": "rollhouse/Pendulum-v1", "env_kwargs": {"max_episode_steps": 3}, "eval_episodes": 2}
    | {"wrap": ["task-sequence:size=4"], "task_steps": STRIDE, "compress": 0.5},
    "bc": NARROW | CARTPOLE | {"updates": 2, "replay_size": 32, "ema": True, "ema_burn_in": 1, "eval_episodes": 2},
    "bc+packed": NARROW
    | {"env": LAMP, "updates": 1, "replay_size": 16, "replay_codec": "zstd", "ema": False}
    | {"recurrent": True, "memory_size": 4, "sequence_steps": 2},
    "ppo-lag": NARROW | {"env": "rollhouse/SafePointGoal1-v0"},
    "safedreamer": RSSM | {"env": "rollhouse/SafeCarButton1-v0", "imagination_steps": 2},
    "hasac": NARROW | REPLAY | {"env": "rollhouse/Spread-v0"},
    "mazero": NARROW
    | REPLAY
    | {"env": "rollhouse/Skirmish-v0", "latent_size": 4, "head_size": 4, "simulations": 3, "samples": 2}
    | {"unroll_steps": 2, "return_steps": 2},
    "fedsarsa": {"env": "rollhouse/RandomMDP-v0", "env_kwargs": {"states": 10}},
    "motif": NARROW | {"env": "rollhouse/Corridor-v0", "preferences": "preferences.jsonl", "reward_updates": 5},
    "llarp": NARROW
    | {"env": TEXT["env"], "env_kwargs": TEXT["env_kwargs"] | {"symbolic": True}, "vision": ""}
    | {"language_model": "llama", "language_layers": 1, "adapter_size": 4, "sequence_steps": 4}
    | {"imitation_steps": STRIDE, "updates": 1, "epochs": 1, "replay_size": 16},
    "rssm": RSSM | {"env": "rollhouse/Pendulum-v1"},
    "dpnets": NARROW | REPLAY | {"env": "rollhouse/Orbit-v0", "features": 2},
    "hard-constraint-moe": REPLAY
    | {"env": "rollhouse/BurgersControl-v0", "horizon": 4, "width": 4, "dilations": [1], "basis_size": 2, "points": 16},
    "llcp": REPLAY
    | {"env": "rollhouse/Roundabout-v0", "env_kwargs": {"max_episode_steps": 4}, "run": "expert"}
    | {"width": 4, "condition_size": 2},
    "c3": {"env": TEXT["env"], "env_kwargs": TEXT["env_kwargs"] | {"resolution": 32}}
    | {"language_model": "bert", "goal_size": 4, "episodes": 20},
    "recat": TEXT | {"text_size": 4, "tree_layers": 1, "episodes": 20},
    "pac-fno": WATCHING | {"branches": 1},
    "atop": WATCHING | {"width": 2},
    "lgpl": {"env": LAMP, "source": ["boxes.json"], "target": "boxes.json", "width": 4},
    "good-at": WATCHING | {"detectors": 1, "attack_steps": 2},
    "self-training": NARROW | {"env": EVACUATION, "logs": "logs.npz"},
    "prior": FRAMES | {"widths": [8]},
    "idempotent-codec": FRAMES | {"width": 2, "latents": 2},
    "bilevel": NARROW | {"env": "rollhouse/Detour-v0", "trial_share": 0},
    "fsar": FRAMES | {"codes": 2, "width": 2, "crop": 8},
}


def agent_of(name):
    return name.partition("+")[0]


def train(name, out=RUN, **changes):
    """From the files of `write_inputs`."""
    settings = COMMON | SETTINGS[name] | changes
    if name == "fedsarsa":
        del settings["minibatch_size"]
    start = rollhouse.fit if name in MODELS else rollhouse.train
    return start(agent_of(name), out=out, progress=False, **settings)


def write_inputs(name):
    """Into the working directory, the files that the settings name."""
    named = json.dumps(SETTINGS[name])
    if "tasks.jsonl" in named:
        scene, goals = (("banana", "sink"), ("ball", "sink")), [("banana", "sofa"), ("ball", "fridge")]
        tasks = [Task(g[0], "mine", "A {} for the {}.".format(*g), scene, arranged(on(*g)), apartment=1) for g in goals]
        save_tasks(tasks, "tasks.jsonl")
    if name == "motif":
        corridor_preferences().save("preferences.jsonl")
    if model := SETTINGS[name].get("language_model"):
        weights = shutil.copytree(tiny_model(model), Path(model)) / "model.safetensors"
        weights.write_bytes(safetensors.torch.save(coarsened(safetensors.torch.load(weights.read_bytes()))))
    if '"player"' in named:
        env = EVACUATION if name == "good-at" else LAMP
        shrink(train("bc", "player", env=env, env_kwargs={}, ema=False, eval_episodes=0))
    if name == "lgpl":
        Image.new("RGB", (16, 16), "red").save("red.png")
        boxes = torch.tensor([[[1, 0.25, 0.25, 0.75, 0.5]]]).repeat(2, 1, 1)
        Path("boxes.json").write_text(json.dumps(coco_document(["red.png"] * 2, (16, 16), boxes, ["lamp"])))
    if name == "self-training":
        env = rollhouse.make(EVACUATION, 4, "cpu")
        logs = env.reset(seed=0).obs | {"actions": env.expert_action()}
        np.savez("logs.npz", **logs, labelled=np.arange(40).reshape(4, 10) % 2 == 0, version=1)


def coarsened(tensors):
    """Large tensors keep a few values, over and over, so that they pack small."""
    return {
        name: own.flatten()[torch.arange(own.numel()) % 53].view_as(own)
        if own.is_floating_point() and own.numel() > 200 and not name.startswith("collector.")
        else own
        for name, own in tensors.items()
    }


def shrink(run):
    for kind in ("step", "best"):
        if checkpoint := run.checkpoints.read(kind, with_states=kind == "step"):
            for folder in run.checkpoints.folders(kind):
                shutil.rmtree(folder)
            parts = {"policy": coarsened(checkpoint.policy), "raw": coarsened(checkpoint.raw)}
            run.checkpoints.write(kind, replace(checkpoint, **parts, states=[*map(coarsened, checkpoint.states)]))
    return run


def write(name):
    write_inputs(name)
    shrink(train(name))
    frames = rollhouse.make(LAMP, 1, "cpu").reset(seed=0).obs
    if name == "fsar":
        Path("stream").write_bytes(open_codec(f"fsar:{RUN}").encode(frames.numpy())[0])
    if name == "idempotent-codec":
        Path("stream").write_bytes(CameraLink(RUN).encode(frames)[0])


def read(name):
    """What the run computes and holds. It is then trained on, which need not give the same numbers in each release."""
    run = Run(RUN)
    found = {"output": moments(_output(name, run.settings)), "weights": sizes(rollhouse.load(run).network)}
    if run.checkpoints.folders("best"):
        found["best"] = sizes(rollhouse.load(run, checkpoint="best").network)
    if name == "motif":
        found["reward"] = RewardModel.load(run).score(["You open the vault.", ""])
    before = run.metrics()
    after = rollhouse.resume(run, before[-1]["step"] + 1, progress=False).metrics()
    assert after[:-1] == before
    return found | {"metrics": before, "resumed": after[-1]["step"]}


def moments(values):
    """A few numbers that depend on all the values and on their order, and hardly on how a machine rounds."""
    values = torch.as_tensor(values).double().flatten()
    return [own.item() for own in (values.mean(), values.std(), (values * torch.linspace(0, 1, len(values))).mean())]


def sizes(network):
    """Sorted, since a later release may rename the tensors as it loads them."""
    tensors = [own.double().nan_to_num(0, 0, 0) for own in network.state_dict().values() if own.numel()]
    return sorted(own.abs().mean().item() for own in tensors)


def _output(name, settings):
    env = rollhouse.make(settings["env"], ROWS, "cpu", **settings["env_kwargs"])
    step = (env := wrap(env, settings["wrap"])).reset(seed=0)
    if name in ("rssm", "dpnets", "hard-constraint-moe", "llcp"):
        return rollhouse.load_model(RUN).predict(step.obs[None], torch.zeros(2, ROWS, *env.action_space.shape)).obs
    if name == "c3":
        return GoalAdapter.load(RUN).from_pictures(step.obs["goal_picture"])
    if name == "prior":
        return load_prior(RUN)(step.obs.permute(0, 3, 1, 2) / 255, 500)
    if name == "fsar":
        return open_codec(f"fsar:{RUN}").decode([Path("stream").read_bytes()])
    if name == "idempotent-codec":
        return CameraLink(RUN).decode([Path("stream").read_bytes()], (16, 16))
    if name == "bilevel":
        return [*wrap(env, [f"bilevel:{RUN}"]).weights.values()]
    if name in MODELS and name != "self-training":
        key = {"recat": "instruction", "lgpl": "slots", "good-at": "links"}.get(name, "")
        terms = {"lgpl": ",threshold=0,slots=2", "good-at": ",threshold=0.5"}.get(name, "")
        return as_dict(wrap(env, [f"{name}:{RUN}{terms}"]).reset(seed=0).obs)[key]
    policy, actions = rollhouse.load(RUN), []
    for _ in range(3):
        actions.append(policy.act(step))
        step = env.step(actions[-1])
    return torch.stack(actions)
