"""Draws outside envs, on a machine with no display too."""

import contextlib
import os
import sys
from collections.abc import Iterator
from ctypes.util import find_library
from functools import cache
from typing import Any

from rollhouse.envs.external.attributes import innermost
from rollhouse.errors import MissingExtraError

# Each library, with the value of MUJOCO_GL that uses it. A GPU's comes first.
_BACKENDS = {"EGL_nvidia": "egl", "OSMesa": "osmesa", "EGL_mesa": "egl"}


def render(env: Any, mode: str) -> Any:
    """One frame of `env` in `mode`, even if the env was made without that mode."""
    # MaMuJoCo is a team's view of one MuJoCo env, which does the drawing.
    env = getattr(env, "single_agent_env", env)
    inner = innermost(env)
    with mujoco_graphics() if hasattr(inner, "mujoco_renderer") else contextlib.nullcontext():
        # Each of a batch's MuJoCo viewers has a graphics context, and assumes that its own is the current one.
        if viewer := getattr(getattr(inner, "mujoco_renderer", None), "viewer", None):
            viewer.make_context_current()
        if getattr(env, "render_mode", None) == mode:
            return env.render()
        # Most simulators read their mode only as they draw, so an env made without one can still be drawn.
        planned, inner.render_mode = getattr(inner, "render_mode", None), mode
        try:
            return inner.render()
        finally:
            inner.render_mode = planned


@cache
def headless_backend() -> str | None:
    """The value of MUJOCO_GL for the best installed library, or None."""
    return next((backend for library, backend in _BACKENDS.items() if find_library(library)), None)


@contextlib.contextmanager
def mujoco_graphics() -> Iterator[None]:
    """Choose MuJoCo's graphics back end for a viewer that opens inside, unless the user or a display has."""
    if sys.platform != "linux" or any(os.environ.get(name) for name in ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY")):
        yield
        return
    backend = headless_backend()
    if backend is None:
        raise MissingExtraError("MuJoCo needs OSMesa or EGL to draw; on Debian or Ubuntu, run: apt install libosmesa6")
    os.environ["MUJOCO_GL"] = backend
    try:
        yield
    finally:
        del os.environ["MUJOCO_GL"]
