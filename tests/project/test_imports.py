import ast
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter

import checkout
import pytest

import rollhouse

# A module may import from its own folder and from earlier layers, but not from a neighbour. Loose modules come first.
ORDER = ["", "engine", "nn", "runs", "data", "training", "world_models llm_bridges", "envs", "agents", "api", "methods"]
LAYERS = {name: rank for rank, names in enumerate([*ORDER, "cli"]) for name in names.split(" ")}
# Documented import paths, whose names have their code in `methods`.
REEXPORTS = {
    f"rollhouse.{name}"
    for name in (
        "envs.wrappers",
        "world_models.diffusion",
        "agents.continual",
        "agents.explaining",
        "agents.parallel",
        "nn.recat",
    )
}


def layer(module):
    name = [*module.split("."), ""][1]
    return name if name in LAYERS else ""


def imported_names(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package.rsplit(".", node.level - 1)[:1] if node.level else []
            yield from (".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names)


def upward_imports(source, package):
    own = layer(package)
    # `from rollhouse import train` is an import of the module that the facade finds it in.
    homes = {f"rollhouse.{name}": f"rollhouse.{home}" for name, home in rollhouse._HOMES.items()}
    names = [homes.get(name, name) for name in imported_names(source, package) if name.startswith("rollhouse.")]
    return [name for name in names if layer(name) != own and LAYERS[layer(name)] >= LAYERS[own]]


def test_imports_point_downwards():
    found = {}
    for module, path in checkout.modules().items():
        if module not in ("rollhouse", "rollhouse.__main__", *REEXPORTS):
            package = module if path.name == "__init__.py" else module.rpartition(".")[0]
            found[module] = upward_imports(path.read_text(), package)
    assert "rollhouse.engine.env" in found
    assert {module: names for module, names in found.items() if names} == {}


def circle_in(sources):
    """Modules that import one another, inside functions and for types too, or None. `sources` have their packages."""
    graph = {}
    for module, (source, package) in sources.items():
        names = (name if name in sources else name.rpartition(".")[0] for name in imported_names(source, package))
        graph[module] = {name for name in names if name in sources and name != module}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_one_another_in_a_circle():
    lazy = ("rollhouse", *REEXPORTS)  # their imports from above serve type checkers alone
    sources = {}
    for module, path in checkout.modules().items():
        source = (
            re.sub(r"\nif TYPE_CHECKING:\n(    .*\n)+", "", path.read_text()) if module in lazy else path.read_text()
        )
        sources[module] = source, module if path.name == "__init__.py" else module.rpartition(".")[0]
    assert circle_in(sources) is None


def test_the_rule_sees_a_circle_through_a_function():
    sources = {
        "p.a": ("from p import b", "p"),
        "p.b": ("def f():\n    from .a import g", "p"),
        "p.c": ("import p.a", "p"),
    }
    assert set(circle_in(sources)) == {"p.a", "p.b"}


@pytest.mark.parametrize(
    ("package", "source", "allowed"),
    [
        ("rollhouse.engine", "import rollhouse.envs.registry", False),
        ("rollhouse.engine", "def f():\n    from rollhouse import agents", False),
        ("rollhouse.engine", "from ..envs import registry", False),
        ("rollhouse.envs", "from rollhouse import train", False),
        ("rollhouse.engine", "from rollhouse.nn import optim", False),
        ("rollhouse.llm_bridges", "import rollhouse.world_models", False),
        ("rollhouse.envs", "from rollhouse.llm_bridges import judges", True),
        ("rollhouse.agents.ppo", "from ..common import off_policy", True),
    ],
)
def test_the_rule_sees_each_form_of_import(package, source, allowed):
    assert bool(upward_imports(source, package)) != allowed


def test_importing_rollhouse_registers_ids_and_loads_nothing_heavy():
    code = (
        "import sys, gymnasium, rollhouse; gymnasium.spec('LangRearrange-v0');"
        "print(*sorted({'torch', 'numba', 'scipy', 'jinja2', 'tyro'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize("name", rollhouse.__all__)
def test_the_facade_finds_each_public_name(name):
    assert getattr(rollhouse, name).__name__ == name
