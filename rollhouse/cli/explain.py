"""`rollhouse explain`."""

import itertools
import json as json_format
from pathlib import Path
from typing import Annotated, Any

from rollhouse.cli import arguments
from rollhouse.cli.arguments import Json, json_object
from rollhouse.errors import InputError
from rollhouse.runs.progress import waiting
from rollhouse.stored import write_new
from rollhouse.terminal import printable

_FIELDS = ("cause", "step", "score", "abnormal", "avoidable", "text")


def explain(
    run: str,
    /,
    model: Annotated[str | None, "DIR"] = None,
    objects: Json = "{}",
    env_kwargs: Json = "{}",
    episodes: int = 100,
    limit: int = 3,
    ask: Annotated[tuple[str, ...], "QUESTION"] = (),
    seed: int = 0,
    out: Annotated[Path | None, "DIR"] = None,
    json: bool = False,
    device: str | None = None,
) -> None:
    """Play episodes, and say which object caused a violation and what would have happened otherwise.

    Args:
        run: A policy's run, pretrained:NAME, or what `rollhouse fit llcp` wrote.
        model: What `rollhouse fit llcp` wrote. Without one, a model is fitted to the policy first, in OUT/model.
        objects: For that fit: which entries of the observation are which object's, the agent first.
        env_kwargs: Env arguments for the episodes to explain, which override the run's key by key.
        episodes: How many episodes to play.
        limit: How many of those with a cost to explain.
        ask: A question about each, such as "Would it happen without hazard 2?". May be repeated.
        seed: Seeds the episodes, and any fitting.
        out: A new folder for the pictures; by default, the first free explanations-N.
    """
    kwargs, entries = json_object(env_kwargs, "--env-kwargs"), json_object(objects, "--objects")
    if limit < 1:
        raise InputError(f"--limit must be at least 1, not {limit}")
    out = out or next(path for n in itertools.count(1) if not (path := Path(f"explanations-{n}")).exists())
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use; choose another --out")
    from rollhouse.api.config import one_run
    from rollhouse.api.evaluation import prepare
    from rollhouse.api.fit import fit, load_model
    from rollhouse.data.pictures import png_bytes
    from rollhouse.envs.tracked import default_names, object_names, track_reader
    from rollhouse.methods.llcp import questions
    from rollhouse.methods.llcp.explanation import explain_episodes
    from rollhouse.methods.llcp.fit import LLCPPolicy

    if model is not None and one_run(model).settings["agent"] != "llcp":
        raise InputError(f"--model takes what `rollhouse fit llcp` wrote, and {model} is not that")
    fitted = one_run(model or run).settings
    if fitted["agent"] == "llcp":
        if entries and entries != fitted.get("objects"):
            raise InputError(f"{model or run} was fitted to other objects; leave --objects out, or fit again")
        entries = fitted.get("objects", {})
    behaviour = one_run(run).settings.get("run", "")
    with prepare(run, env_kwargs=kwargs, episodes=episodes, device=device) as setup:
        env, policy = setup.env, setup.policy
        count = track_reader(env, entries)(env.reset().obs).shape[1]
        for question in ask:  # before the slow part
            questions.parse(question, object_names(env, entries) or default_names(count))
        if isinstance(policy, LLCPPolicy):
            policy.set_behaviour(behaviour, env)
            policy, model = policy.behaviour, model or run
        source = (
            model or fit("llcp", run=run, objects=entries, seed=seed, device=str(env.device), out=out / "model").path
        )
        with waiting("playing"):
            found, costly = explain_episodes(load_model(source, device=env.device), env, policy, episodes, seed, limit)

    rows: list[dict[str, Any]] = []
    for index, one in found.items():
        picture = out / f"episode-{index}.png"
        write_new(picture, png_bytes(one.picture()))
        facts = {"episode": index} | {name: getattr(one, name) for name in _FIELDS}
        rows.append(facts | {"answers": [one.ask(question) for question in ask], "picture": str(picture)})
    if json:
        print(json_format.dumps({"episodes": episodes, "with_cost": costly, "explanations": rows}))
        return
    print(f"{costly} of {episodes} episodes had a cost")
    for row in rows:
        answers = (f"{question} {answer}" for question, answer in zip(ask, row["answers"], strict=True))
        print(f"\nepisode {row['episode']}", *map(printable, [row["text"], *answers, row["picture"]]), sep="\n  ")


def main(argv: list[str]) -> None:
    """Run the command with the flags `argv`."""
    arguments.run("explain", explain, argv)
