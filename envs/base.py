"""Bases of the small native envs, which check the arguments of `render` and `expert_action` once for all."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.native import NativeEnv
from rollhouse.errors import InputError, unknown_name

Frame = NDArray[np.uint8] | str


class RenderedEnv(NativeEnv):
    """A subclass that lists a render mode writes `_render`."""

    def render(self, index: int = 0, mode: str = "rgb_array") -> Frame:
        if mode not in self.render_modes:
            return super().render(index, mode)
        if not self.state:
            raise InputError("call reset() before render()")
        return self._render(index)

    def _render(self, index: int) -> Frame:
        raise NotImplementedError


class SingleExpertEnv(RenderedEnv):
    """An env with one scripted expert, which has no name."""

    def expert_action(self, expert: str | None = None) -> Tensor:
        if expert is not None:
            raise unknown_name("expert", expert, ())
        if not self.state:
            raise InputError("call reset() before expert_action()")
        return self._expert_action()

    @abstractmethod
    def _expert_action(self) -> Tensor: ...
