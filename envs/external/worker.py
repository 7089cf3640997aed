"""A worker process, which runs one shard on its parent's commands."""

import contextlib
import faulthandler
import fcntl
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from rollhouse.envs.external import pickling
from rollhouse.envs.external.probe import probe
from rollhouse.envs.external.profile import Profile
from rollhouse.envs.external.shard import Shard
from rollhouse.errors import EnvError, RollhouseError

DONE, FAILED, PROGRESS = "done", "failed", "progress"
_SPIN_SECONDS = 0.002
_NOTHING = pickle.dumps((DONE, None))


class _Worker:
    def __init__(self, connection: Connection, memory: int) -> None:
        self.connection, self.memory = connection, memory
        self.shard: Shard | None = None
        self._kept: list[Any] = []
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def serve(self) -> None:
        command = None
        while command != "close":
            self._spin_wait()
            message = self.connection.recv_bytes()
            try:
                command, arguments = pickle.loads(message)
                result = getattr(self if hasattr(self, command) else self.shard, command)(*arguments)
                reply = _NOTHING if result is None else pickling.dumps((DONE, result))
            except Exception as error:
                known = error if isinstance(error, RollhouseError) else EnvError(f"a worker failed: {error!r}")
                reply = pickle.dumps((FAILED, (known, traceback.format_exc())))
            self.connection.send_bytes(reply)

    def _spin_wait(self) -> None:
        """Poll briefly before sleeping. Workers that sleep between steps tend to be woken onto one core."""
        deadline = time.perf_counter() + _SPIN_SECONDS
        while not self._poller.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()

    def load(self, pickled: pickling.PickledBuilder) -> None:
        self.builder = pickled.open()

    def probe(self, seed: int) -> Profile:
        return probe(self.builder, seed, lambda: self.connection.send((PROGRESS, None)), self._kept)

    def build(self, profile: bytes, num_envs: int, rows: range) -> None:
        loaded: Profile = pickle.loads(profile)
        self.shard = Shard(self.builder, loaded, loaded.arrays(num_envs, self.memory), rows)
        self.shard.build(*self._kept)

    def close(self) -> None:
        if self.shard is not None:
            self.shard.close()


def main(channel: int, lifeline: int, memory: int) -> None:
    """Serve commands until closed. The arguments are inherited file descriptors."""
    for file in (channel, lifeline, memory):
        os.set_inheritable(file, False)
    _die_with_parent(lifeline)
    faulthandler.enable()  # shows the line on which a simulator crashed
    if sys.platform == "linux":
        # Otherwise a worker that wakes takes the parent's core before the parent has woken the others.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    worker = _Worker(Connection(channel), memory)
    try:
        worker.serve()
    except (EOFError, ConnectionError):
        worker.close()
    # Graphics libraries often crash or complain in their destructors, and the envs are closed by now.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _die_with_parent(lifeline: int) -> None:
    """The parent holds the other end of `lifeline` and never writes, so it turns readable only as the parent ends."""

    def kill_group(*_: Any) -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    if sys.platform != "linux":
        threading.Thread(target=kill_group, daemon=True).start()
        return
    # The kernel sends this signal itself, so it also ends a simulator that is stuck outside Python.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline)
    if poller.poll(0):
        kill_group()
