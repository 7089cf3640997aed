"""The shell examples of the manual: parsing them, and running them with small budgets."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

from rollhouse.api.registry import AGENTS, MODELS, agent_class
from rollhouse.cli import arguments, main

# What only a user can supply: a server, a model or data of their own, a large download, or many processes.
ONLY_PARSED = re.compile(
    r'MODEL|BASE|LLMBAR|SmolLM2|ddpm-cifar10|tuned/step|"url"|runs/large|per-node (8|10)|--help'
    r'|"habitat"|habitat:|mine --objects'
)
# Each setting that an agent or a model has is shrunk to this.
SMALL_SETTINGS = {
    **dict.fromkeys(("steps", "task_steps", "imitation_steps", "states", "frames", "episodes", "pairs"), 64),
    **dict.fromkeys(("updates", "reward_updates", "epochs", "eval_episodes", "collect_episodes", "attack_steps"), 1),
    "num_envs": 4,
    "rollout_steps": 8,
    "minibatch_size": 8,
    "warmup_steps": 32,
    "replay_size": 1024,
    "judge": "google/flan-t5-base",
    "control_pairs": "0",
}
OWN_SETTINGS = {
    "fedsarsa": {"num_envs": None},  # one for each value of --vary
    "hard-constraint-moe": {"rollout_steps": 32, "steps": 128},
    "llarp": {"num_envs": 16, "rollout_steps": 4, "minibatch_size": 64, "steps": 128},  # room for microbatches
    "llcp": {"rollout_steps": 40, "num_envs": 16},
}
SMALL_FLAGS = {
    "data restore": "--steps 2 --runs 1",
    "eval": "--episodes 2",
    "explain": "--episodes 4 --limit 1",
    "fit scod": "--episodes 40",
    "generate object": "--steps 4 --rounds 0",
    "generate textures": "--steps 2 --count 1",
    "judge audit": "--pairs 5",
    "merge": "--episodes 2",
    "motif annotate": "--pairs 32 --judge google/flan-t5-base --control-pairs 0",
    "motif collect": "--collect-episodes 1",
    "motif fit": "--reward-updates 1",
    "record": "--episodes 8",
    "report": "--episodes 2 --clips 0",
    "resume": "--steps 128",
    "tasks audit": "--limit 8 --test mine.jsonl",
    "tasks evolve": "--limit 8",
    "tune": "--budget 3",
}


def lines_of(block):
    """Each command of a shell block, with the number of its first line in the block."""
    for found in re.finditer(r"^\S(?:.*\\\n)*.*", block, flags=re.MULTILINE):
        yield block.count("\n", 0, found.start()), shlex.join(shlex.split(found[0].replace("\\\n", ""), comments=True))


def arguments_of(line):
    """What `rollhouse` is given, directly or under torchrun; or None for another program."""
    line = line.replace("scripts/train.py", "-m rollhouse train")
    found = re.fullmatch(r"(?:torchrun --nproc-per-node \d+ -m )?rollhouse (.*)", line)
    return found and shlex.split(found[1])


class Parsed(Exception):
    pass


def parse(words):
    """The values that the command's own parser reads. Nothing runs, and the runs that it names need not exist."""
    real_parse, real_read_first = arguments.parse, arguments.read_first

    def stop(*given):
        raise Parsed(real_parse(*given))

    def read_first(command, names, argv):
        return real_read_first(command, [name for name in names if name in ("env", "preset")], argv)

    with mock.patch.multiple(arguments, parse=stop, read_first=read_first):
        try:
            raise SystemExit(main(words))
        except Parsed as parsed:
            values = parsed.args[0]
    return {name: json.loads(value) if name.endswith("_kwargs") else value for name, value in values.items()}


def shrunk(words):
    """A later flag overrides an earlier one."""
    if words[0] in ("train", "fit") and (words[1] in AGENTS | MODELS or ":" in words[1]):
        fields = set(agent_class(words[1]).Config.setting_names())
        fields -= set() if "--task-steps" in words else {"task_steps"}
        fields -= {"eval_episodes"} if words[0] == "fit" else set()
        small = (SMALL_SETTINGS | OWN_SETTINGS.get(words[1], {})).items()
        return words + [f"--{name.replace('_', '-')}={value}" for name, value in small if name in fields and value]
    return words + SMALL_FLAGS.get(" ".join(words[:2]), SMALL_FLAGS.get(words[0], "")).split()


def runs_here(line):
    return arguments_of(line) is not None and not ONLY_PARSED.search(line)


def shell(line):
    if not runs_here(line):
        return
    words = arguments_of(line)
    print("$", line, flush=True)
    if line.startswith("torchrun"):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", *line.split()[1:3]]
        subprocess.run([*torchrun, "-m", "rollhouse", *shrunk(words)], check=True)
    else:
        assert main(shrunk(words)) == 0, line


def prepare(page, script):
    """Make what the page's commands take the reader to have."""
    if page in ("evaluation", "extending"):
        Path("my_policy.py" if page == "evaluation" else "mine.py").write_text(script)
    for step in _PRESUMED.get(page, ()):
        shell(f"rollhouse {step}") if isinstance(step, str) else step()


def _tasks():
    from rollhouse.envs.rearrange import load_tasks, save_tasks

    save_tasks(load_tasks("validation", limit=8), "mine.jsonl")


def _boxes():
    from rollhouse.envs.rearrange import export_boxes

    for folder in ("many", "few"):
        export_boxes(folder, 8, apartments=[0])


def _pictures():
    from PIL import Image, ImageDraw

    picture = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(picture).ellipse((8, 4, 56, 60), "teal")
    Path("photos/mugs").mkdir(parents=True)
    for name in ("my-mug.png", "photos/mugs/one.png"):
        picture.save(name)


def _fallback():
    Path("my_module.py").write_text("def my_function(obs):\n    return 0\n")


_POLE, _REARRANGE = "--env rollhouse/CartPole-v1", "--env LangRearrange-v0"
_CAPTIONS = "motif collect --env rollhouse/Corridor-v0 --out captions.jsonl"
_PRESUMED = {
    "density-pruning": [f"record expert {_REARRANGE} --out demos-v0", _CAPTIONS],
    "diffusion": [_pictures],
    "dreamcraft3d": [_pictures],
    "evaluation": [f"train ppo {_POLE} --out runs/cartpole"],
    "fps": [f"record expert {_REARRANGE} --wrap blur:2 --out blurry-v0"],
    "judges": ["judge check google/flan-t5-base --strategy alone --pairs 2 --out judge.json"],
    "lgpl": [_boxes],
    "merging": [f"train bc {_REARRANGE} --out runs/base"],
    "report": [
        f"train bc {_REARRANGE} --preset demo --out runs/demo-1",
        *(f"train {agent} {_POLE} --out runs/{agent}" for agent in ("bc", "ppo")),
        f"train ppo {_POLE} --out runs/still-training",
    ],
    "scod": [_fallback],
    "train-test-similarity": [_tasks, "tasks evolve train --out evolved.jsonl"],
    "world-models": ["record expert --env rollhouse/Pendulum-v1 --out me/swing-v0"],
}
