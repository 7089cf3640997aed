"""The check that every agent who must act has a legal action."""

from torch import Tensor

from rollhouse.errors import EnvError


def lacks_action(action_mask: Tensor, alive: Tensor | None) -> Tensor:
    """`[N]`: whether `action_mask` `[N, (A), choices]` allows nothing to an agent that is still `alive`."""
    stuck = ~action_mask.any(-1)
    return stuck if alive is None else (stuck & alive).any(-1)


def require_legal_action(action_mask: Tensor | None, alive: Tensor | None) -> None:
    """Raise `EnvError` for the first env that `lacks_action`."""
    if action_mask is not None:
        refuse_stuck(lacks_action(action_mask, alive))


def refuse_stuck(stuck: Tensor) -> None:
    """Raise `EnvError` for the first env that is true in `stuck` `[..., N]`."""
    if stuck.any():
        raise EnvError(f"env {int(stuck.nonzero()[0, -1])} allows no action: its action mask is all false")
