"""Looking through an env's wrappers."""

from collections.abc import Iterator

from rollhouse.engine.env import BatchedEnv, Wrapper


def layers(env: BatchedEnv) -> Iterator[BatchedEnv]:
    """`env` and each env inside it, the outermost first."""
    yield env
    if isinstance(env, Wrapper):
        yield from layers(env.env)
