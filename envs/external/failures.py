"""The errors of outside envs, each of which names the env's index and the cause."""

import contextlib
import traceback
from collections.abc import Iterator

from rollhouse.envs.external.builder import EnvBuilder
from rollhouse.envs.external.lookup import missing_package
from rollhouse.envs.external.values import ContractError
from rollhouse.errors import EnvError, InputError, RollhouseError

# Imports, downloads and scene loading make a first call far slower than a step.
START_SECONDS = 600.0


class EnvLostError(EnvError):
    """An env hung or died, so its batch can't go on."""


def env_error(builder: EnvBuilder, index: int, what: str, kind: type[EnvError] = EnvError) -> EnvError:
    """An error whose message reads "env 3 of NAME", then `what`."""
    return kind(f"env {index} of {builder.name} {what}")


def hung(builder: EnvBuilder, index: int, activity: str, seconds: float) -> EnvError:
    """The error for an env that passed its timeout."""
    what = f"hung during {activity}, with no answer in {seconds:g} s; if it is only slow, raise step_timeout"
    return env_error(builder, index, what, EnvLostError)


def tick_seconds(timeout: float) -> float:
    """The watchdog's period. Counting ticks instead of reading a clock keeps a suspended job from timing out."""
    return min(1.0, timeout / 4)


def wrap_error(builder: EnvBuilder, index: int, activity: str, error: BaseException) -> RollhouseError:
    """`error` as one of ours, naming the env, the activity and the cause."""
    if isinstance(error, ContractError):
        return env_error(builder, index, str(error))
    if isinstance(error, SystemExit):
        return env_error(builder, index, f"called exit({error.code!r}) during {activity}")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    detail = f": {error}" if str(error) else f", in {frame.name} ({frame.filename}, line {frame.lineno})"
    what = f"raised {type(error).__name__} during {activity}{detail}"
    return missing_package(error) or env_error(builder, index, what)


@contextlib.contextmanager
def wrap_errors(builder: EnvBuilder, index: int, activity: str, keep_input_errors: bool = False) -> Iterator[None]:
    """Re-raise any error of the block through `wrap_error`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if keep_input_errors and isinstance(error, InputError):
            raise
        raise wrap_error(builder, index, activity, error) from error
