"""What the API reference needs from the source: MkDocs hooks, and extensions of Griffe, which reads it statically."""

import ast
import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parent.parent
_TREE = tempfile.TemporaryDirectory()


def on_config(config: Any) -> None:
    """Griffe can't follow the package-dir mapping, so it gets a copy of the source laid out as installed."""
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in folders.items():
        target = Path(_TREE.name, *package.split("."))
        shutil.copytree(ROOT / folder, target, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    config.plugins["mkdocstrings"].config.handlers["python"]["paths"] = [_TREE.name]


on_config.mkdocs_priority = 1  # type: ignore[attr-defined]  # before mkdocstrings reads its paths


class Exports(griffe.Extension):
    """Find the names of `lazy_exports`, and fail on any that the reference would silently leave out."""

    def on_module_members(self, *, node: Any, mod: griffe.Module, **_: Any) -> None:
        for statement in node.body:
            match statement:
                case ast.Assign(value=ast.Call(func=ast.Name("lazy_exports"), args=[_, ast.Dict() as homes])):
                    for name, home in ast.literal_eval(homes).items():
                        mod.set_member(name, griffe.Alias(name, f"rollhouse.{home}.{name}"))
                        mod[name].public = True

    def on_module(self, *, mod: griffe.Module, **_: Any) -> None:
        for name in map(str, mod.exports or ()):
            if name not in mod.members or not mod[name].canonical_path:
                raise ValueError(f"{mod.path} exports {name}, but doesn't import it, even under TYPE_CHECKING")


class Fields(griffe.Extension):
    """Describe a field by the help of its `setting(default, help)`, or by the comment that ends its line."""

    def on_attribute_instance(self, *, node: Any, attr: griffe.Attribute, agent: Any, **_: Any) -> None:
        if isinstance(node, ast.FunctionDef):  # a property
            return
        line = agent.code.splitlines()[node.end_lineno - 1]
        text = line.partition("  # ")[2]
        match node.value:
            case ast.Call(func=ast.Name("setting"), args=[default, ast.Constant(str(text)), *_]):
                attr.value = ast.unparse(default)
        if text and not text.startswith(("type:", "noqa")):
            attr.docstring = griffe.Docstring(text, parent=attr)
        if attr.labels == {"instance-attribute"} and isinstance(agent.current, griffe.Function):
            attr.public = False  # set in a constructor
