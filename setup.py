"""Lists the packages, which pyproject.toml can't do for several source folders under one name. The rest is there."""

import tomllib
from pathlib import Path

from setuptools import setup

folders = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]["package-dir"]
packages = {
    ".".join([package, *source.parent.relative_to(folder).parts])
    for package, folder in folders.items()
    for source in Path(folder).rglob("*.py")
}
setup(packages=sorted(packages))
