"""`rollhouse play`."""

from pathlib import Path
from typing import Annotated

from rollhouse.cli import arguments
from rollhouse.cli.arguments import Json, json_object
from rollhouse.errors import InputError, whole_number
from rollhouse.stored import require_new

_ANIMATIONS = (".gif", ".png", ".webp")


def play(
    env: str | None = None,
    env_kwargs: Json = "{}",
    policy: Annotated[str | None, "RUN"] = None,
    seed: int = 0,
    task: int | None = None,
    width: int | None = None,
    out: Annotated[Path | None, "FILE"] = None,
) -> None:
    """Type actions and see the frames. Type `help` for the actions and commands.

    Args:
        env: The env to play; by default, the policy's, or else LangRearrange-v0.
        env_kwargs: The env's keyword arguments.
        policy: A run directory or pretrained:NAME. You then type instructions, and watch it follow them.
        seed: The random seed of the episodes.
        task: The task to play, counting from 0; by default, the env samples one for each episode.
        width: The picture's width in columns, or 0 for no picture; by default, what fits the terminal.
        out: A new .gif, .png or .webp file to write the frames to, as an animation.
    """
    kwargs = json_object(env_kwargs, "--env-kwargs")
    for flag, value in (("--task", task), ("--width", width)):
        whole_number(flag, value or 0, 0, 2**31 - 1)
    if fixed := kwargs.keys() & {"num_envs", "device", "seed"}:
        raise InputError(f"--env-kwargs cannot set {min(fixed)}: play runs one env on the CPU, seeded by --seed")
    if out is not None:
        if out.suffix.lower() not in _ANIMATIONS:
            raise InputError(f"--out needs a name that ends in {', '.join(_ANIMATIONS)}, not {out.name!r}")
        require_new(out)
    if policy is not None:
        from rollhouse.cli.play_policy import play_with_policy

        return play_with_policy(policy, env, kwargs, seed, task, width, out)
    from rollhouse.cli.play_screen import Game, Screen
    from rollhouse.envs.registry import make

    with make(env or "LangRearrange-v0", num_envs=1, device="cpu", seed=seed, **kwargs) as batch:
        screen = Screen(batch, width, out)
        try:
            Game(batch, screen, task).run()
        finally:
            screen.save()


def main(argv: list[str]) -> None:
    """Run the command with the flags `argv`."""
    arguments.run("play", play, argv)
