"""Runs outside envs in worker processes, which write into memory shared with this one."""

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing import Pipe
from typing import Any

from rollhouse.engine.spaces import Arrays
from rollhouse.envs.external import pickling
from rollhouse.envs.external.builder import EnvBuilder
from rollhouse.envs.external.failures import START_SECONDS, EnvLostError, env_error, hung, tick_seconds
from rollhouse.envs.external.profile import Profile
from rollhouse.envs.external.worker import FAILED, PROGRESS
from rollhouse.errors import EnvError

# A plain interpreter, unlike `multiprocessing`'s, doesn't run the user's script again. A scheduler may signal every
# process of a job, and a worker must last until the parent has saved. It sets a handler that does nothing, because
# a simulator's own subprocesses would inherit SIG_IGN.
_BOOTSTRAP = """
import json, signal, sys
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
    signal.siginterrupt(number, False)
sys.path[:], files = json.loads(sys.argv.pop())
from rollhouse.envs.external.worker import main
main(*files)
"""
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_STANDARD_ERROR = 2
_SECONDS_TO_CLOSE, _SECONDS_TO_FINISH = 10.0, 1.0


class WorkerError(Exception):
    """Carries a worker's traceback, as the cause of the error raised here."""


class _Process:
    def __init__(self, memory: int) -> None:
        self.rows, self.owes_reply = range(0), False
        self.connection, channel = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)
        with channel, lifeline:
            files = [channel.fileno(), lifeline.fileno(), memory]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps([list(map(str, sys.path)), files])],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,  # a simulator's chatter must not mix with our results
                env=_ONE_THREAD | dict(os.environ),
                pass_fds=files,
                start_new_session=True,  # out of Ctrl-C's reach, and in one group with what the simulator starts
            )
        self.poller = select.poll()
        self.poller.register(self.connection, select.POLLIN)

    def send(self, message: bytes) -> None:
        self.owes_reply = True
        with contextlib.suppress(ConnectionError):  # the wait for the reply reports the death
            self.connection.send_bytes(message)

    def end(self, seconds: float) -> None:
        """Give the worker `seconds` to exit, and then kill it and all that it started."""
        if self.connection.closed:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        self._lifeline.close()


class WorkerPool:
    """Runs one shard in each worker process, and reports a worker that hangs or dies."""

    def __init__(self, builder: EnvBuilder, num_envs: int, workers: int, timeout: float) -> None:
        self._pickled, self._builder, self._timeout = pickling.PickledBuilder.pack(builder), builder, timeout
        self._owner, self._memory = os.getpid(), _anonymous_file()
        self._arrays: Arrays = {}
        self._processes: list[_Process] = []
        try:
            self.spread(num_envs, workers)
        except BaseException:
            self.close()
            raise

    def spread(self, num_envs: int, workers: int) -> None:
        """Before `build`: grow to this many workers, and share the rows among them."""
        self.workers = workers
        while len(self._processes) < workers:
            self._processes.append(_Process(self._memory))
        for index, worker in enumerate(self._processes):
            worker.rows = range(num_envs * index // workers, num_envs * (index + 1) // workers)
        self.run("load", self._pickled, slow=True)

    def probe(self, seed: int) -> Profile:
        self._processes[0].send(pickle.dumps(("probe", (seed,))))
        return self._receive(self._processes[0], "a trial episode", slow=True)

    def build(self, profile: Profile, num_envs: int) -> Arrays:
        os.ftruncate(self._memory, profile.size(num_envs))
        self._arrays, packed = profile.arrays(num_envs, self._memory), pickling.dumps(profile)
        for worker in self._processes:
            self._arrays["cursor"][worker.rows.start] = worker.rows.start
            worker.send(pickle.dumps(("build", (packed, num_envs, worker.rows))))
        for worker in self._processes:
            self._receive(worker, "construction", slow=True)
        return self._arrays

    def run(self, command: str, *arguments: Any, slow: bool = False) -> list[Any]:
        message = pickle.dumps((command, arguments))
        for worker in self._processes:
            if worker.owes_reply:  # the last call was interrupted, or another worker failed it
                self._next_reply(worker, "an earlier call", slow=True)
            worker.send(message)
        return [self._receive(worker, "start-up" if command == "load" else command, slow) for worker in self._processes]

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked copy must leave its parent's workers alone
            return
        busy = any(worker.owes_reply for worker in self._processes)
        deadline = time.monotonic() + (_SECONDS_TO_FINISH if busy else _SECONDS_TO_CLOSE)
        for worker in self._processes:
            if not worker.connection.closed:
                worker.send(pickle.dumps(("close", ())))
        for worker in self._processes:
            worker.end(max(0.0, deadline - time.monotonic()))
        os.close(self._memory)

    def _receive(self, worker: _Process, activity: str, slow: bool) -> Any:
        kind, content = self._next_reply(worker, activity, slow)
        while kind == PROGRESS:
            kind, content = self._next_reply(worker, activity, slow=False)
        if kind == FAILED:
            raise content[0] from WorkerError(content[1])
        return content

    def _next_reply(self, worker: _Process, activity: str, slow: bool) -> tuple[str, Any]:
        allowed = max(self._timeout, START_SECONDS) if slow else self._timeout
        tick, seen, waited = tick_seconds(self._timeout), None, 0.0
        while not worker.poller.poll(1000 * tick):
            if worker.process.poll() is not None:
                raise self._died(worker, activity)
            index = self._running_env(worker)
            waited, seen = waited + tick if index == seen else 0.0, index
            if waited >= allowed:
                worker.end(0)
                raise hung(self._builder, index, activity, allowed)
        try:
            reply = pickle.loads(worker.connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._died(worker, activity) from None
        worker.owes_reply = reply[0] == PROGRESS
        return reply

    def _running_env(self, worker: _Process) -> int:
        return int(self._arrays["cursor"][worker.rows.start]) if self._arrays else worker.rows.start

    def _died(self, worker: _Process, activity: str) -> EnvError:
        worker.end(_SECONDS_TO_FINISH)
        code = worker.process.returncode
        cause = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL:
            cause += ", as happens when memory runs out"
        what = f"died during {activity}: its worker {cause}"
        return env_error(self._builder, self._running_env(worker), what, EnvLostError)


def _anonymous_file() -> int:
    """An unlinked file, which the system frees however the processes that hold it end."""
    if sys.platform == "linux":
        return os.memfd_create("rollhouse")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
