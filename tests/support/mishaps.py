"""Real processes to which things happen. They fork from one server that has done the slow imports."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollhouse
from rollhouse.api.registry import agent_class
from rollhouse.cli import main
from rollhouse.envs.export.gymnasium import make_single
from rollhouse.ids import NATIVE_ENVS

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "pytest",
        "rollhouse.api.training",
        "rollhouse.cli.train",
        "rollhouse.envs.export.gymnasium",
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.tokenization_auto",
        "tensorboard.compat.proto.event_pb2",
        "tensorboard.summary.writer.record_writer",
    ]
)


def run(function, *arguments):
    """The exit status of a new process that calls `function`: negative for the signal that killed it."""
    process = _FORKS.Process(target=function, args=arguments)
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode


def command(argv, log, steps=None, mishap=None):
    """`rollhouse ARGV`, with standard error in the file `log`. `mishap` strikes in the update after `steps`."""
    with open(log, "w") as file:
        os.dup2(file.fileno(), 2)
    if mishap is not None:
        agent = agent_class(argv[1])
        update = agent.update

        def unlucky(self, rollout, done):
            if done == steps:
                mishap()
            return update(self, rollout, done)

        agent.update = unlucky
    sys.exit(main(argv))


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def ctrl_c_twice():
    ctrl_c()
    ctrl_c()


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def kill_9():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_9_while_writing(operations=3):
    """Die just before the given number of changes to checkpoints' files: by default, between two of one's files."""
    left = [operations]

    def count(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and "w" in str(arguments[1]))
        if changes and any(word in str(arguments[0]) for word in ("step-", ".safetensors", "manifest")):
            left[0] -= 1
            if not left[0]:
                kill_9()

    sys.addaudithook(count)


def fill_disk():
    """From now on the system refuses to let any file grow past the size of a short log."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


def write_until_killed(checkpoints, checkpoint, operations):
    kill_9_while_writing(operations)
    checkpoints.write("step", checkpoint)


class _Fragile(gym.Wrapper):
    def __init__(self, env, fuse):
        super().__init__(env)
        self.fuse = Path(fuse)

    def step(self, action):
        if self.fuse.exists():
            raise OSError("the simulator lost its licence")
        return super().step(action)


def outside(native, arguments, fuse):
    """A native env as an outside simulator, which raises while the file `fuse` exists."""
    arguments = {name: value for name, value in arguments.items() if name != "max_episode_steps"}
    env = make_single(**(gym.spec(native).kwargs if native in NATIVE_ENVS else {"batched": native}) | arguments)
    return _Fragile(gym.wrappers.TimeLimit(env, 7), fuse)


def act(run, observations, out):
    policy = rollhouse.load(run)
    np.save(out, [policy.act(obs) for obs in observations])
