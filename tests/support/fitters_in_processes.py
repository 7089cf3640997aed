"""What each of two processes does to try every fitter. It leaves the model's tensors."""

import os
import sys
from contextlib import chdir
from pathlib import Path

import safetensors.torch
import sample_runs
from under_torchrun import watch

import rollhouse
from rollhouse.api.registry import MODELS


def fit(name):
    weights = {}
    undo = watch(name, lambda agent, _: weights.update(agent.policy.state_dict()))
    changes = {"lgpl": {"num_envs": 1, "rollout_steps": 32}, "bilevel": {"trial_share": 0.1}}.get(name, {})
    rollhouse.resume(sample_runs.train(name, **{"num_envs": 4, "steps": 64} | changes), 96)
    undo()
    safetensors.torch.save_file({key: own.contiguous().clone() for key, own in weights.items()}, "weights")


if __name__ == "__main__":
    homes = {name: Path(sys.argv[1], os.environ["RANK"], name) for name in MODELS}
    # Each writes its own inputs as if it were alone, since in a group only the first process saves.
    for step, size in ((sample_runs.write_inputs, "1"), (fit, os.environ["WORLD_SIZE"])):
        os.environ["WORLD_SIZE"] = size
        for name, home in homes.items():
            home.mkdir(parents=True, exist_ok=True)
            with chdir(home):
                step(name)
