"""What stored settings name beyond rollhouse itself: code to import, servers to contact and variables to read."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, NamedTuple

import gymnasium as gym

from rollhouse.credentials import OWN_PREFIX, PLACEHOLDER
from rollhouse.imports import resolve
from rollhouse.objects import is_missing, is_object

# Those of the defaults, the presets and the docs.
OUR_MODELS = frozenset(
    {
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "facebook/dinov2-base",
        "facebook/dinov2-small",
        "google/flan-t5-base",
        "google/flan-t5-small",
        "google/flan-t5-xl",
        "openlm-research/open_llama_7b_v2",
        "sentence-transformers/all-MiniLM-L6-v2",
    }
)
_SIMULATOR_ID = re.compile(
    r"(?P<package>rollhouse|gymnasium|gymnasium_robotics|safety_gymnasium|minigrid|nle|ale_py):[\w/-]+-v\d+"
    r"|(?P<vmas>vmas):[a-z_]+"
    r"|pettingzoo:(?P<zoo>pettingzoo\.[a-z]+|mpe2|gymnasium_robotics)\.[a-z]\w*_v\d+"
)
_NOT_MODULES = ("pretrained", "expert", "fsar")  # as in expert:search
_MODEL_SETTINGS = ("language_model", "vision", "judge", "prior")
_SERVER_SETTING = re.compile(r"(.*_)?(url|uri|host|hostname|address|endpoint|server)|api_key_env|trust", re.I)
_PART_CLASSES = {
    "gymnasium.core.Env",
    "pettingzoo.utils.env.ParallelEnv",
    "rollhouse.engine.agent.Learner",
    "rollhouse.engine.env.BatchedEnv",
}


class Reference(NamedTuple):
    """A setting whose value needs trust."""

    setting: str  # as a dotted path
    value: str
    code: str = ""  # the `module:Name` in it, where it names one

    @property
    def package(self) -> str:
        return re.split("[.:]", self.code)[0]


def references(settings: Mapping[str, Any]) -> list[Reference]:
    """All the references in `settings`. Every string is searched, so new settings need no entry here."""
    templates = " ".join(text for path, text in leaves(settings) if path[-1] == "wrap")
    found = []
    for path, text in leaves(settings):
        codes = list(_named_in(path[-1].rpartition(".")[2], text))
        if f"{{{path[-1]}}}" in templates and re.search("[:,=]", text):  # a search pastes it into a wrapper
            codes.append("")
        found += [Reference(".".join(path), text, code) for code in codes]
    return list(dict.fromkeys(found))


def local_models(settings: Mapping[str, Any]) -> list[Reference]:
    """The models that are named by a relative path, which from another directory reads as a name on the hub."""
    named = ((path, text) for path, text in leaves(settings) if path[-1].rpartition(".")[2] in _MODEL_SETTINGS)
    return [Reference(".".join(path), text) for path, text in named if not os.path.isabs(text) and os.path.exists(text)]


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each value as text, with the keys that lead to it. A table may be stored as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from leaves(part, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from leaves(part, path)
    elif value is not None:
        yield path, str(value)


def is_already_loaded(reference: Reference) -> bool:
    """Whether it is a registered id or the class of an env, wrapper or agent, of ours or imported already."""
    module, _, name = reference.code.partition(":")
    if is_object(reference.code) and (module != "__main__" or is_missing(reference.code)):  # nothing is imported
        return reference.value == reference.code
    if not name or reference.value.removeprefix("pettingzoo:") != reference.code:  # an argument may name more
        return False
    if reference.package == "rollhouse" and "._" not in module:
        with suppress(ImportError):
            import_module(module)
    if module not in sys.modules:
        return False
    found = vars(sys.modules[module]).get(name)
    bases = {f"{base.__module__}.{base.__name__}" for base in found.__mro__} if isinstance(found, type) else set()
    return bool(bases & _PART_CLASSES) or (found is None and name in gym.registry)


def folder_of(package: str, *folders: str) -> str:
    """Which of the working directory and `folders` the package would be imported from, or ''."""
    for folder in map(os.path.abspath, (".", *folders)) if package.isidentifier() else ():
        if (local := PathFinder.find_spec(package, [folder])) and _origin(package) in ("", local.origin):
            return folder
    return ""


def _origin(package: str) -> str | None:
    """Its file on the import path, or '' where it has none. Nothing is imported."""
    with suppress(ValueError):  # __main__ has no spec
        return spec.origin if (spec := find_spec(package)) else ""
    return ""


def _named_in(name: str, text: str) -> Iterator[str]:
    """The `module:Name` of each piece of code, and '' for anything else that takes trust."""
    if any(name in _MODEL_SETTINGS or not variable.startswith(OWN_PREFIX) for variable in PLACEHOLDER.findall(text)):
        yield ""
    text = PLACEHOLDER.sub("_", text)
    if (text and _SERVER_SETTING.fullmatch(name)) or "://" in text or text.startswith("prompted:"):
        yield ""
    elif name == "env":
        yield from _named_by_env(text)
    elif name == "wrap":
        yield from _named_by_wrapper(text)
    elif name == "agent":
        yield from [text] * (":" in text)
    elif name in _MODEL_SETTINGS and _is_on_the_hub(text):
        yield ""
    elif _is_code(text):
        yield text


def _named_by_env(text: str) -> Iterator[str]:
    known = _SIMULATOR_ID.fullmatch(text)
    package = (known["package"] or known["vmas"] or known["zoo"]).partition(".")[0] if known else ""
    if ":" in text and not (known and (package == "rollhouse" or not folder_of(package))):
        yield text.removeprefix("pettingzoo:")


def _named_by_wrapper(text: str) -> Iterator[str]:
    name, _, argument = text.partition(":")
    if name not in resolve("rollhouse.envs.wrappers:WRAPPERS"):
        yield from [f"{name}:{argument.partition(':')[0]}"] * bool(argument or "{" in name)
        return
    for index, term in enumerate(argument.split(",")):
        left, equals, right = term.strip().partition("=")
        prior = right if left == "prior" else left if name == "fps" and not index and not equals else ""
        if _is_on_the_hub(prior) or "{" in prior or (equals and "{" in left):
            yield ""
        yield from filter(_is_code, (left, right))


def _is_code(text: str) -> bool:
    module, _, name = text.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        return False
    return module not in _NOT_MODULES or bool(_origin(module) != "" or folder_of(module))


def _is_on_the_hub(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and name not in OUR_MODELS and not os.path.exists(name)
