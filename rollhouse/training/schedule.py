"""A run's step count and clock, and when to log, evaluate, checkpoint and stop."""

import math
import time
from dataclasses import dataclass

from rollhouse.engine import distributed
from rollhouse.engine.config import Config

LOG_ROWS = 400  # about this many rows of metrics in a run
LOG_UPDATES = 20  # and one at least this often
FIRST_SAVE_SECONDS = 5.0
SAVING_SHARE = 0.05  # the most of the time that checkpoints at evaluations may take


@dataclass(frozen=True)
class Due:
    """What the driver must do after an update."""

    log: bool
    evaluate: bool
    save: bool
    stop: bool


class Schedule:
    """`stride` is the env steps in one update. Logs and evaluations go by steps alone, so that they repeat."""

    def __init__(self, config: Config, stride: int) -> None:
        self.config, self.stride = config, stride
        self.total = math.ceil(config.steps / stride) * stride
        self.steps, self.seconds, self._save_seconds = 0, 0.0, 0.0
        self._log_every = min(max(self.total // LOG_ROWS, stride), LOG_UPDATES * stride)
        self.start()

    @property
    def finished(self) -> bool:
        return self.steps >= self.total

    def start(self) -> None:
        """Time this stretch of training from now."""
        self._began = self._saved = time.perf_counter()
        self._earlier_seconds = self.seconds

    def note_save(self, began: float) -> None:
        self._saved = time.perf_counter()
        self._save_seconds = self._saved - began

    def advance(self, signal: int) -> Due:
        """Count one update. Every process gets the same answer, whichever one's clock or signal caused it."""
        config, now = self.config, time.perf_counter()
        self.steps += self.stride
        self.seconds = self._earlier_seconds + now - self._began
        signal, out_of_time, long_unsaved = distributed.largest(
            signal,
            0 < config.max_minutes * 60 <= now - self._began,
            self._is_long_unsaved(now - self._saved),
        )
        last = bool(self.finished or out_of_time)
        stop = last or signal > 0
        evaluate = config.eval_episodes > 0 and (last or self._passed(config.eval_every))
        save = bool(stop or long_unsaved or self._passed(config.checkpoint_every))
        log = stop or evaluate or self.steps == self.stride or self._passed(self._log_every)
        return Due(log, evaluate, save, stop)

    def _is_long_unsaved(self, unsaved: float) -> bool:
        """Unless the user goes by steps, a kill loses at most half of a young run, and rarely an evaluated policy."""
        config = self.config
        if not config.checkpoint_minutes or config.checkpoint_every:
            return 0 < config.checkpoint_minutes * 60 <= unsaved
        evaluating = config.eval_episodes > 0 and self._passed(config.eval_every)
        longest = min(config.checkpoint_minutes * 60, max(FIRST_SAVE_SECONDS, self.seconds / 2))
        return unsaved >= longest or (evaluating and self._save_seconds <= SAVING_SHARE * unsaved)

    def _passed(self, interval: int) -> bool:
        """Whether the last update reached a multiple of `interval`."""
        return interval > 0 and self.steps // interval > (self.steps - self.stride) // interval
