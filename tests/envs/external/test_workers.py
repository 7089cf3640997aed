import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import outside_envs
import pytest
import torch
from gymnasium import spaces
from outside_envs import Counter, Echo, Faulty, Whereabouts

import rollhouse
from rollhouse.envs.external import placement
from rollhouse.errors import EnvError, InputError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
UP = torch.ones(4, dtype=torch.int64)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def children(pid="self"):
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == (os.getpid() if pid == "self" else pid):
                found.add(int(stat.parent.name))
        except OSError:
            continue
    return found


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = children()
    yield
    assert children() <= before


def start_script(tmp_path, text):
    script = tmp_path / "script.py"
    script.write_text(text)
    environment = os.environ | {"PYTHONPATH": str(Path(outside_envs.__file__).parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, script], cwd=tmp_path, env=environment, start_new_session=True, **pipes)


ANYWHERE = {
    "raise": "raised ZeroDivisionError during step: the wheel fell off",
    "hang": "hung during step, with no answer in 1 s",
    "nan": "returned NaN in its observation",
}
IN_PROCESS = {
    "spin": "hung during step",
    "reset": "raised OSError during reset: no such level",
    "sys.exit": r"called exit\(4\) during step",
    "last nan": "returned NaN in its observation",
    "infinite reward": "returned infinity in its reward",
    "two rewards": "returned a reward that is not one number",
    "no reward": "returned a reward that is not one number: None",
    "short": r"returned a bad observation: .* shape \(2,\), and should have \(3,\)",
    "scalar": r"returned a bad observation: .* shape \(\), and should have \(3,\)",
    "four values": "returned 4 value",
}
IN_WORKERS = {"os._exit": "died during step: its worker exited with code 5", "crash": "died .*Segmentation fault"}


@pytest.mark.parametrize(
    ("workers", "fault"), [*((0, fault) for fault in ANYWHERE | IN_PROCESS), *((2, f) for f in ANYWHERE | IN_WORKERS)]
)
def test_a_fault_names_the_env_and_the_cause(workers, fault):
    timeout = 1 if fault in ("hang", "spin") else 60
    env = rollhouse.make(Faulty, 4, "cpu", workers=workers, step_timeout=timeout, fault=fault)
    env.reset(seed=torch.tensor([10, 12, 14, 2]))
    env.step(UP)
    env.step(UP)
    cause = (ANYWHERE | IN_PROCESS | IN_WORKERS)[fault]
    with pytest.raises(EnvError, match=f"^env 3 of Faulty {cause}"):
        env.step(UP)
    assert env.state_dict()["steps"] == 2  # a trainer can still save


@pytest.mark.parametrize(
    ("space", "value", "cause"),
    [
        (spaces.Discrete(3, start=1), 0, "observed 0, which is outside"),
        (spaces.MultiBinary(1), [float("nan")], "such as nan"),
    ],
)
def test_a_bad_whole_number_is_a_fault(space, value, cause):
    class Broken(Echo):
        def observe(self):
            return value

    with pytest.raises(EnvError, match=f"env 0 .*{cause}"):
        rollhouse.make(Broken, 1, "cpu", observation_space=space).reset()


@pytest.mark.parametrize(
    ("workers", "fault", "cause"), [(0, "hang", "hung"), (1, "hang", "hung"), (1, "os._exit", "died")]
)
def test_a_fault_in_the_trial_episode_is_reported(workers, fault, cause):
    with pytest.raises(EnvError, match=f"env 0 of Faulty {cause} during a trial episode"):
        rollhouse.make(Faulty, 1, "cpu", seed=2, workers=workers, step_timeout=1, fault=fault)


def test_a_worker_that_fails_to_build_shows_its_traceback():
    def broken():
        raise OSError("no licence")

    with pytest.raises(EnvError, match="env 0 of broken raised OSError during construction: no licence") as caught:
        rollhouse.make(broken, 2, "cpu", workers=2)
    assert "in broken" in str(caught.value.__cause__)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*cannot be seeded")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_time_limit_is_for_each_env_not_the_batch(workers):
    with rollhouse.make(Whereabouts, 12, "cpu", workers=workers, step_timeout=2, seconds=0.25) as env:
        env.reset()
        assert env.step(torch.zeros(12, dtype=torch.int64)).reward.sum() == 12


@pytest.mark.filterwarnings("ignore:.*cannot be seeded")
def test_workers_share_out_the_envs_and_import_nothing_heavy():
    made = []
    thread = threading.Thread(target=lambda: made.append(rollhouse.make(Whereabouts, 5, "cpu", workers=2)))
    thread.start()  # the workers must outlive the thread that started them
    thread.join()
    obs = made[0].reset().obs
    assert sorted(obs[:, 0].unique(return_counts=True)[1].tolist()) == [2, 3]
    assert os.getpid() not in obs[:, 0] and not obs[:, 1].any()
    mapped = Path(f"/proc/{obs[0, 0]}/maps").read_text()
    assert "/memfd:rollhouse" in mapped and "/dev/shm" not in mapped  # no file that a kill could leave behind
    made.clear()  # and end when the env is dropped
    assert not any(map(is_running, obs[:, 0].tolist()))


def test_costly_envs_go_to_workers_unless_they_cannot_be_sent(monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 2)
    lock = threading.Lock()

    def unsendable():
        return lock and Whereabouts(0.002)

    assert rollhouse.make("CartPole-v1", 64, "cpu").workers == 0
    with rollhouse.make(Whereabouts, 4, "cpu", max_episode_steps=5, seconds=0.002) as env:
        assert env.workers == 2
    assert rollhouse.make(unsendable, 4, "cpu", max_episode_steps=5).workers == 0
    with pytest.raises(InputError, match=r"can't be sent to a worker .*lock"):
        rollhouse.make(unsendable, 4, "cpu", workers=1)


@pytest.mark.parametrize(
    ("seconds", "num_envs", "cores", "workers"),
    [(1e-5, 4096, 8, 0), (1e-4, 2, 8, 0), (1e-4, 8, 8, 3), (1e-2, 4, 8, 4), (1e-2, 64, 8, 8), (1e-2, 64, 1, 0)],
)
def test_the_number_of_workers_follows_the_cost(seconds, num_envs, cores, workers):
    assert placement.worthwhile_workers(seconds, num_envs, cores) == workers


class Registered(Counter):
    pass


def test_an_env_registered_in_a_test_runs_in_workers(monkeypatch):
    monkeypatch.setitem(gym.registry, "Here-v0", gym.envs.registration.EnvSpec("Here-v0", f"{__name__}:Registered"))
    with rollhouse.make("Here-v0", 2, "cpu", seed=4, workers=1) as env:
        assert env.reset().obs[:, 0].tolist() == [4, 5]


def test_a_script_needs_no_guard_and_its_workers_outlast_signals(tmp_path):
    script = """
import signal, gymnasium as gym, torch, rollhouse, outside_envs
class Mine(outside_envs.Counter):
    def step(self, action):
        print("chatter")
        return super().step(action)
gym.register("Mine-v0", "__main__:Mine")
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
sources = "Mine-v0", lambda: gym.make("Mine-v0")
envs = [rollhouse.make(source, 1, "cpu", workers=1, max_episode_steps=2) for source in sources]
for env in envs:
    env.reset()
print("ready", flush=True)
input()
print(*(env.step(torch.tensor([1])).reward.item() for env in envs))
"""
    with start_script(tmp_path, script) as parent:
        assert parent.stdout.readline() == "ready\n"
        workers = children(parent.pid)
        for number in (signal.SIGINT, signal.SIGTERM):
            os.killpg(parent.pid, number)
            for worker in workers:
                os.kill(worker, number)
        assert (parent.communicate("\n")[0], parent.returncode) == ("1.0 1.0\n", 0)
    assert len(workers) == 2 and not any(map(is_running, workers))


def test_workers_and_their_children_die_with_a_killed_parent(tmp_path):
    script = """
import torch, rollhouse
env = rollhouse.make("outside_envs:Faulty", 4, "cpu", workers=2, fault="hang in C", marker="marker")
env.reset()
while True:
    env.step(torch.ones(4, dtype=torch.int64))
"""
    marker = tmp_path / "marker"
    with start_script(tmp_path, script) as parent:
        try:
            wait_until(lambda: marker.exists() and marker.read_text().endswith("\n"))
            descendants = children(parent.pid) | {int(marker.read_text())}
        finally:
            parent.kill()
    assert len(descendants) == 3
    wait_until(lambda: not any(map(is_running, descendants)))


def test_a_batch_survives_an_interrupted_call(monkeypatch):
    with rollhouse.make(Counter, 4, "cpu", workers=2) as env:
        env.reset()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(env._runner, "_receive", lambda *_: signal.default_int_handler(signal.SIGINT, None))
            env.step(UP)
        assert env.reset(seed=8).obs.tolist() == [[seed, 0, 0] for seed in range(8, 12)]
        assert env.step(UP).obs[:, 2].tolist() == [1] * 4
