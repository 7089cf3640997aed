"""`rollhouse list`."""

import inspect

from rollhouse.cli import arguments


def show() -> None:
    """Show the envs, agents, presets, wrappers and pretrained policies."""
    from rollhouse.agents.policies.settings import PRETRAINED_ENCODERS
    from rollhouse.api.registry import AGENTS, MODELS, agent_class, presets, pretrained_runs
    from rollhouse.envs.wrappers import WRAPPERS
    from rollhouse.ids import NATIVE_ENVS
    from rollhouse.imports import resolve
    from rollhouse.runs.directory import Run
    from rollhouse.world_models.diffusion.prior import SHIPPED

    runs = {name: Run(path).settings for name, path in pretrained_runs().items()}
    sections = {
        "Envs": {name: _summary(resolve(native.reference)) for name, native in NATIVE_ENVS.items()}
        | {"ID, module:Name, pettingzoo:MODULE": "Any Gymnasium env, batched env or PettingZoo parallel env."},
        "Agents": {name: _summary(agent_class(name)) for name in AGENTS},
        "Models to fit": {name: _summary(agent_class(name)) for name in MODELS}
        | {"scod": "The rule by which a policy hands over to a fallback."},
        "Presets": {name: ", ".join(presets(name)) for name in AGENTS | MODELS},
        "Wrappers": {name: _summary(wrapper) for name, wrapper in WRAPPERS.items()},
        "Pretrained": {name: f"A policy for {run['env']}, trained by {run['agent']}." for name, run in runs.items()}
        | dict.fromkeys(PRETRAINED_ENCODERS, "A frozen vision encoder, for --vision.")
        | dict.fromkeys(SHIPPED, "A diffusion prior, for fps, idempotent-codec and `rollhouse generate`."),
    }
    width = max(len(name) for rows in sections.values() for name in rows)
    blocks = [
        [title, *(f"  {name:{width}}  {text}" for name, text in rows.items())] for title, rows in sections.items()
    ]
    print("\n\n".join("\n".join(block) for block in blocks))


def _summary(thing: object) -> str:
    return (inspect.getdoc(thing) or "").partition("\n")[0]


def main(argv: list[str]) -> None:
    arguments.run("list", show, argv)
