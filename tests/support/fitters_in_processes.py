"""What each of two processes does to try every fitter. It leaves the model's tensors, or the refusal."""

import os
import sys
from contextlib import chdir
from pathlib import Path

import safetensors.torch
import sample_runs
from tiny_models import tiny_model
from under_torchrun import watch

import rollhouse
from rollhouse.api.registry import MODELS, agent_class
from rollhouse.errors import InputError


def fit(name):
    weights = {}
    undo = watch(name, lambda agent, _: weights.update(agent.policy.state_dict()))
    sample_runs.write_inputs(name)
    rollhouse.resume(sample_runs.train(name, num_envs=4, steps=64), 96, progress=False)
    undo()
    safetensors.torch.save_file({key: own.contiguous().clone() for key, own in weights.items()}, "weights")


def refuse(name):
    try:
        rollhouse.fit(name, "rollhouse/Detour-v0", out="run")
    except InputError as error:
        Path("refusal").write_text(str(error))


if __name__ == "__main__":
    tiny_model("bert")  # once in a process group, transformers saves from the first process alone
    for name in MODELS:
        (home := Path(sys.argv[1], os.environ["RANK"], name)).mkdir(parents=True)
        with chdir(home):
            (fit if agent_class(name).supports_data_parallel else refuse)(name)
