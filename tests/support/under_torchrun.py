"""What each process of a `torchrun` test does, in a directory of its own that stands for another machine's disk."""

import json
import os
import sys
from pathlib import Path

import federations
import mishaps
import pipelines
import safetensors.torch
import torch
import torch.distributed as dist
from quick_runs import STRIDE, agent_of, arguments, train
from tiny_models import tiny_model

from rollhouse.api.registry import AGENTS, agent_class
from rollhouse.cli import main

# One minibatch, so that the processes' shares add up to the single process's.
WHOLE_BATCH = {"minibatch_size": STRIDE, "steps": 3 * STRIDE}
COMPARED = ["ppo", "ppo/recurrent", "ppo/team"]
PARALLEL = [name for name in AGENTS if agent_class(name).supports_data_parallel]
REHEARSAL = {"rehearse": True, "eval_episodes": 0}


def watch(name, hook):
    """Call `hook(agent, steps)` after each update. Returns a function that undoes this."""
    agent = agent_class(name)
    update = agent.update

    def watched(self, rollout, steps):
        logged = update(self, rollout, steps)
        hook(self, steps)
        return logged

    agent.update = watched
    return lambda: setattr(agent, "update", update)


def train_and_keep_weights(case, out, file=None, **changes):
    weights = {}
    undo = watch(agent_of(case), lambda agent, _: weights.update(agent.policy.state_dict()))
    train(case, out, **changes)
    undo()
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    safetensors.torch.save_file(copies, file or f"{out.replace('/', '-')}.safetensors")


def work(rank, agents):
    tiny_model("gpt2")
    tiny_model()  # once in a process group, transformers saves from the first process alone
    for case in COMPARED:
        train_and_keep_weights(case, f"compared/{case.replace('/', '-')}", **WHOLE_BATCH)
    federations.work(train_and_keep_weights)
    pipelines.work(rank)
    for name in agents:
        for graphs in (True, False):
            train(name, f"rehearsed/{name}-{graphs}", **REHEARSAL | {"compile": graphs})
    codes = {"timeout": dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.days}
    for name in agents:
        train_and_keep_weights(name, f"unbroken/{name}")
        undo = watch(name, lambda _, steps: rank == 1 and steps == 2 * STRIDE and mishaps.ctrl_c())
        codes[f"{name} interrupted"] = main(["train", *arguments(name, f"resumed/{name}")])
        undo()
        codes[f"{name} resumed"] = main(["resume", f"resumed/{name}"])
    attempts = {
        "repeated": ["ppo", "--config", "unbroken/ppo/config.toml", "--out", "repeated"],
        "init": arguments("ppo", "init", init="unbroken/ppo"),
        "taken": arguments("ppo", "unbroken/ppo"),
        "uneven": arguments("ppo", "mistake", num_envs=3),
        "no init": arguments("ppo", "mistake", init="nowhere"),
        "bad evaluation": arguments("ppo", "mistake", eval_env_kwargs={"colour": 1}),
        "not parallel": arguments("user_package:Reinforce", "mistake"),
    }
    codes |= {name: main(["train", *words]) for name, words in attempts.items()}

    # Last, one process vanishes. With status 0, so that torchrun leaves the other to notice.
    Path("codes.json").write_text(json.dumps(codes))
    watch("ppo", lambda _, steps: rank == 1 and steps == 2 * STRIDE and os._exit(0))
    codes["abandoned"] = main(["train", *arguments("ppo", "abandoned")])
    Path("codes.json").write_text(json.dumps(codes))


if __name__ == "__main__":
    home = Path(sys.argv[1], f"machine-{os.environ['RANK']}")
    home.mkdir()
    os.chdir(home)
    work(int(os.environ["RANK"]), sys.argv[2:])
