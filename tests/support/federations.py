"""Federated and compressed trainings that give one result in one process and in two."""

import quick_runs
import torch
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import rollhouse
from rollhouse.engine import distributed
from rollhouse.engine.compression import ErrorFeedback, register_hook

_FAMILY = {"env": "rollhouse/RandomMDP-v0", "env_kwargs": {"states": 10, "kernel_spread": 1.0, "reward_spread": 0.5}}
CASES = {
    "family": _FAMILY,
    "compressed": _FAMILY | {"compress": 0.2, "participation": 0.5},
    "outside": {"env": "Pendulum-v1", "vary": {"g": [8.0, 10.0, 12.0]}, "features": "fourier", "candidates": 8},
}
COMPRESSED = {"compress": 0.1, "participation": 0.7, "ema": True, "ema_burn_in": 2}


def train(case, out):
    settings = quick_runs.COMMON | {"eval_episodes": 0} | CASES[case]
    return rollhouse.train("fedsarsa", out=out, progress=False, **settings)


def descend(hooked):
    """The weights after six steps on two clients' data, by the hook in two processes or by hand in one."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
        data = torch.randn(2, 8, 4)
    parameters = list(model.parameters())
    feedback = ErrorFeedback(len(parameters_to_vector(parameters)), 0.1, clients=1 if hooked else 2, smoothness=[1, 3])
    if hooked:  # tiny buckets, which are regrouped after the first step
        model = DistributedDataParallel(model, bucket_cap_mb=1e-4)
        register_hook(model, feedback)
    for _ in range(6):
        if hooked:
            model.zero_grad()
            model(data[distributed.rank()]).square().mean().backward()
            gradient = parameters_to_vector(parameter.grad for parameter in parameters)
        else:
            each = (torch.autograd.grad(model(rows).square().mean(), parameters) for rows in data)
            gradient = feedback(torch.stack([parameters_to_vector(gradients) for gradients in each]))
        vector_to_parameters(parameters_to_vector(parameters).detach() - 0.1 * gradient, parameters)
    return parameters_to_vector(parameters).detach(), feedback.bytes_sent


def work(train_and_keep_weights):
    for case in CASES:
        train(case, f"federated/{case}")
    weights, sent = descend(hooked=True)
    save_file({"weights": weights, "bytes": torch.tensor(sent)}, "hooked.tensors")
    train_and_keep_weights("ppo", "compressed/unbroken", "compressed.tensors", **COMPRESSED)
    half = quick_runs.train("ppo", "compressed/resumed", steps=3 * quick_runs.STRIDE, **COMPRESSED)
    rollhouse.resume(half, quick_runs.COMMON["steps"], progress=False)
