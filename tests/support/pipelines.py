"""The pipelined trainings that the `torchrun` test runs, and repeats in one process."""

import math

import safetensors.torch
import torch
from quick_runs import STRIDE, train
from tiny_models import tiny_model

import rollhouse
from rollhouse.engine import distributed

BASE = {"imitation_steps": 0, "steps": 2 * STRIDE, "epochs": 3, "minibatch_size": STRIDE, "eval_episodes": 0}
BASE |= {"optimizer": "adam", "language_layers": 3, "weight_decay": 0.1, "max_grad_norm": 0.0, "ema": False}
TRAINED = {"language_from_scratch": True}
CASES = {
    "1f1b": TRAINED | {"post_validation": False, "max_grad_norm": 0.01, "skip_connections": False},
    "zb-h1": {"lora_rank": 2, "microbatches": 3, "language_model": "gpt2"},
    "zb-h2": TRAINED | {"max_grad_norm": 0.01, "skip_connections": True},
    "auto": {"pipeline_memory": 2, "skip_connections": True},
}
# The first stage's part of the gradient, and the second's. The second and third steps must be undone there.
GRADIENTS = [(0.3, 0.4), (0.6, 3.0), (0.5, math.nan), (2.0, 0.1), (0.1, 0.2)]
RATE = 0.1


def trained(schedule, out, **changes):
    settings = BASE | CASES[schedule] | changes
    return train("llarp", out, **settings | {"language_model": tiny_model(settings.get("language_model", "llama"))})


def force_gradients(rank):
    from rollhouse.methods.zero_bubble.optimizer import RollbackAdam
    from rollhouse.methods.zero_bubble.pipeline import Microbatch, Pipeline
    from rollhouse.methods.zero_bubble.schedules import hand_made

    weight = torch.nn.Parameter(torch.ones(1))

    def minibatch(slopes):
        def forward(given):
            return weight * slopes[0] / 4 if given is None else (given + weight * slopes[1] / 4).sum()

        return [Microbatch(forward, (1,))] * 4

    pipeline = Pipeline(RollbackAdam([weight], 0.1, 1e-8), torch.device("cpu"), 1.0, post_validation=True)
    pipeline.train(map(minibatch, GRADIENTS), hand_made("zb-h2", 2, 4), False, RATE)
    found = {"weights": distributed.concatenate(weight.detach(), [1, 1]), "redone": torch.tensor(pipeline.redone)}
    safetensors.torch.save_file(found, "forced.pipeline")


def work(rank):
    for schedule in CASES:
        trained(schedule, f"pipelined/{schedule}", pipeline=schedule)
    trained("zb-h2", "pipelined/resumed", pipeline="zb-h2", steps=STRIDE)
    rollhouse.resume("pipelined/resumed", 2 * STRIDE, progress=False)
    force_gradients(rank)
