"""LangRearrange at 64×64: against copying its frames, against MiniGrid's BabyAI, and at ten times the batch.

Every action goes to another receptacle, so the view changes at every step. Timings cover whole episodes with their
resets. They leave out the first steps, in which kernels compile and the empty rooms are drawn.
"""

import io
import itertools
from contextlib import redirect_stdout

import gymnasium as gym
import torch
from torch import Tensor

import rollhouse
from benchmarks._stepping import sizes
from benchmarks.harness import Options, Results, Work, threads
from rollhouse.engine.spaces import as_dict
from rollhouse.envs.external.placement import usable_cores
from rollhouse.envs.rearrange.env import LangRearrange
from rollhouse.envs.rearrange.world import ACTIONS, MAX_STEPS, RECEPTACLES

RESOLUTION = 64
BABYAI = "BabyAI-GoToLocal-v0"


def run(options: Options) -> Results:
    options.require_cpu()
    results = Results(options)
    count = options.pick(1024, quick=4)
    env, large = (started(size, options.device) for size in (count, 10 * count))
    stepping = episodes(env)

    def on_one_thread() -> float:
        with threads(1):
            return stepping()

    with threads(usable_cores()) as used:
        contestants = {
            "rearrange": stepping,
            "rearrange_one_thread": on_one_thread,
            "rearrange_tenfold": episodes(large),
            "copy": copying(env),
        }
        for size in sizes(options):
            sized = started(size, options.device)
            contestants |= {f"rearrange_{size}": episodes(sized), f"copy_{size}": copying(sized)}
        if results.has_peer("babyai", "minigrid"):
            contestants["babyai"] = babyai()
        results.race(contestants, "steps/s", threads=used, num_envs=count, resolution=RESOLUTION)
        results.measurements["rearrange_one_thread"] |= {"threads": 1}
        results.measurements["rearrange_tenfold"] |= {"num_envs": 10 * count}
        for name, size in itertools.product(("rearrange", "copy"), sizes(options)):
            results.measurements[f"{name}_{size}"] |= {"num_envs": size}
        results.measurements["babyai"] |= {"env": BABYAI, "threads": 1, "num_envs": 1, "resolution": 56}
        results.record("frames_changed", [share_of_frames_changed(env)], "of all frames")

    results.compare("rearrange", "copy", at_least=1 / 20)
    results.compare("rearrange", "babyai", at_least=40)
    for size in sizes(options):
        results.compare(f"rearrange_{size}", f"copy_{size}", at_least=1 / 20)
        results.compare(f"rearrange_{size}", "babyai", at_least=1)
    results.compare("rearrange_one_thread", "babyai")
    results.compare("rearrange_tenfold", "rearrange", at_least=1)
    return results


def started(num_envs: int, device: torch.device) -> LangRearrange:
    env = rollhouse.make("LangRearrange-v0", num_envs=num_envs, device=device, resolution=RESOLUTION)
    assert isinstance(env, LangRearrange)
    env.reset(seed=0)
    return env


def tours(env: LangRearrange) -> Tensor:
    """`[receptacles, N]` actions that can be repeated. With 11 receptacles, any stride visits them all."""
    places, rows = len(RECEPTACLES), torch.arange(env.num_envs)
    strides = 1 + rows // places % (places - 1)
    navigate = torch.tensor([ACTIONS.index(f"navigate {name}") for name in RECEPTACLES])
    return navigate[(rows + strides * torch.arange(places)[:, None]) % places].to(env.device)


def episodes(env: LangRearrange) -> Work:
    actions = itertools.cycle(tours(env))

    def work() -> float:
        for _ in range(MAX_STEPS):
            env.step(next(actions))
        return MAX_STEPS * env.num_envs

    return work


def share_of_frames_changed(env: LangRearrange) -> float:
    frames = torch.stack([as_dict(env.step(actions).obs)["rgb"].clone() for actions in tours(env)])
    return (frames[1:] != frames[:-1]).flatten(2).any(2).float().mean().item()


def copying(env: LangRearrange) -> Work:
    frames = env.observe(env.state)["rgb"].clone()
    copy = torch.empty_like(frames)
    return lambda: len(copy.copy_(frames))


def babyai() -> Work:
    from minigrid.wrappers import RGBImgPartialObsWrapper

    env = RGBImgPartialObsWrapper(gym.make(BABYAI, disable_env_checker=True))
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(256)]

    def work() -> float:
        with redirect_stdout(io.StringIO()):  # it prints each level that it rejects
            for action in actions:
                if any(env.step(action)[2:4]):
                    env.reset()
        return len(actions)

    return work
