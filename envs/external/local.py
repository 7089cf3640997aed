"""Runs outside envs in this process, and interrupts one that hangs."""

import contextlib
import faulthandler
import math
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from rollhouse.engine.spaces import Arrays
from rollhouse.envs.external.builder import EnvBuilder
from rollhouse.envs.external.failures import START_SECONDS, EnvLostError, hung, tick_seconds
from rollhouse.envs.external.probe import probe
from rollhouse.envs.external.profile import Profile
from rollhouse.envs.external.shard import Shard

# Ignored by default and almost never used, unlike SIGALRM and SIGUSR1, which test runners and schedulers claim.
_SIGNAL = getattr(signal, "SIGURG", None)


class _Interrupted(BaseException):
    """Not an `Exception`, so that an env's own retry loop can't swallow it."""


class LocalRunner:
    """Runs one shard in this process. A watchdog thread interrupts a call that passes the timeout."""

    workers = 0
    _in_main_thread: "LocalRunner | None" = None

    def __init__(self, builder: EnvBuilder, timeout: float) -> None:
        self._builder, self._timeout = builder, timeout
        self._shard: Shard | None = None
        self._closed = threading.Event()
        self._calls, self._allowed, self._overdue = 0, math.inf, -1
        # A simulator that crashes here takes the process with it. This at least shows the line.
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
            if not faulthandler.is_enabled():
                faulthandler.enable(sys.__stderr__ or sys.stderr)
        if _SIGNAL and timeout < math.inf and threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, LocalRunner._interrupt)
            threading.Thread(target=self._watch, name="rollhouse-watchdog", daemon=True).start()

    def probe(self, seed: int) -> Profile:
        def on_progress() -> None:
            self._allowed, self._calls = self._timeout, self._calls + 1

        return self._watched("a trial episode", START_SECONDS, probe, self._builder, seed, on_progress)

    def build(self, profile: Profile, num_envs: int) -> Arrays:
        self._shard = Shard(self._builder, profile, profile.arrays(num_envs), range(num_envs))
        self._watched("construction", START_SECONDS, self._shard.build)
        return self._shard.arrays

    def run(self, command: str, *arguments: Any, slow: bool = False) -> list[Any]:
        """Call a method of the shard. A `slow` call may load assets, and has a longer timeout."""
        return [self._watched(command, START_SECONDS if slow else 0, getattr(self._shard, command), *arguments)]

    def close(self) -> None:
        try:
            with contextlib.suppress(EnvLostError):
                if self._shard is not None:
                    self.run("close")
        finally:
            self._closed.set()

    def _watched(self, activity: str, at_least: float, function: Callable[..., Any], *arguments: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():  # Python can interrupt no other
            return function(*arguments)
        outer, LocalRunner._in_main_thread = LocalRunner._in_main_thread, self
        self._allowed, self._calls = max(self._timeout, at_least), self._calls + 1
        try:
            return function(*arguments)
        except _Interrupted as interruption:
            raise hung(self._builder, self._running_env(), activity, self._allowed) from interruption
        finally:
            LocalRunner._in_main_thread = outer

    def _running_env(self) -> int:
        return 0 if self._shard is None else int(self._shard.arrays["cursor"][0])

    def _watch(self) -> None:
        tick, seen, waited = tick_seconds(self._timeout), None, 0.0
        while not self._closed.wait(tick):
            position = (self._calls, self._running_env()) if LocalRunner._in_main_thread is self else None
            waited, seen = waited + tick if position and position == seen else 0.0, position
            if position and waited >= self._allowed and _SIGNAL:
                self._overdue = position[0]
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    @staticmethod
    def _interrupt(*_: object) -> None:
        runner = LocalRunner._in_main_thread
        if runner is not None and runner._overdue == runner._calls:
            runner._overdue = -1
            raise _Interrupted
