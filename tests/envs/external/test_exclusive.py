import os

import gymnasium as gym

from rollhouse.envs.building import build_env
from rollhouse.objects import name_of


def test_an_exclusive_env_starts_once_in_each_process_and_evaluations_start_one(tmp_path):
    def make_env(log):
        env = gym.make("CartPole-v1")
        env.is_exclusive = True
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        return env

    for evaluates, count in ((False, 2), (True, 1)):
        log = tmp_path / str(count)
        with build_env(name_of(make_env), {"log": str(log), "workers": 1}, (), 2, "cpu", evaluates) as env:
            assert len(env.reset().obs) == env.num_envs == count
        processes = log.read_text().split()
        assert len(processes) == len(set(processes)) == count
