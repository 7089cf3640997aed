"""The `text-as-bytes` wrapper, which the exports to other libraries use too."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rollhouse.engine.env import BatchedEnv, Wrapper
from rollhouse.engine.spaces import Space, layout


class TextAsBytes(Wrapper):
    """Present text as a Box of zero-padded UTF-8 bytes, for libraries that can't take a Text space."""

    # Text already travels as those bytes, so only the spaces change.
    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(env)
        self.observation_space = _without_text(env.observation_space)
        if env.team and env.team.equal_observations:
            self.team = replace(env.team, observation_spaces=(self.observation_space,) * len(env.team))


def _without_text(space: Space) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _without_text(part)) for name, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_without_text, space))
    return spaces.Box(0, 255, layout(space).shape, np.uint8) if isinstance(space, spaces.Text) else space
