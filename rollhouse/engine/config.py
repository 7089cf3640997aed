"""The settings of a run: one flat dataclass that is also the command's flags and the run's `config.toml`."""

import inspect
import json
import sys
import tomllib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin, get_type_hints

import tomli_w

from rollhouse.credentials import redacted
from rollhouse.engine.plug_ins import (
    keywords_for,
    plug_in_defaults,
    plug_in_fields,
    possible_plug_ins,
    setting_fields,
    with_plug_ins,
)
from rollhouse.errors import InputError, unknown_name
from rollhouse.ids import TASK_FILTERS, TASK_SETS
from rollhouse.objects import name_of
from rollhouse.records import as_number, parse_toml, squash
from rollhouse.text_files import read_text

FORMAT_VERSION = 1
# What `train` and config files use for themselves.
RECORDS = ("versions", "digests")
_OF_TRAIN = ("agent", "callback", "config", "help", "out", "preset", "progress", "resume", "track", "trust")
RESERVED_NAMES = frozenset({*_OF_TRAIN, "version", *RECORDS})
Value = TypeVar("Value")


def setting(default: Value, help: str, low: float | None = None, high: float | None = None) -> Value:
    """A config field with its help text and, for numbers, inclusive bounds."""
    metadata = {"help": help, "low": low, "high": high}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


@dataclass(kw_only=True)
class Config:
    """The settings that every agent has. A subclass adds fields: bool, int, float, str, Literal, tuple or dict."""

    # The fields that shape the policy. `init` carries them over along with the weights.
    policy_fields: ClassVar[tuple[str, ...]] = ()
    # The fields that say how the same weights act, such as a search's size. `load` may override them.
    acting_fields: ClassVar[tuple[str, ...]] = ()
    # What a field was, in a run that was stored before it existed, where that is not its default.
    former_values: ClassVar[Mapping[str, Any]] = {}
    # The inherited fields that `without` has turned into constants.
    constants: ClassVar[tuple[str, ...]] = ()

    env: str = setting("", "A Gymnasium id, module:Name, pettingzoo:MODULE, vmas:SCENARIO or habitat:CONFIG.")
    env_kwargs: dict[str, Any] = setting({}, "The env's arguments.")
    wrap: tuple[str, ...] = setting((), "A wrapper, as NAME[:ARG] or module:Name[:ARG]. May be repeated.")
    measure: tuple[str, ...] = setting((), "A key of extras or info to log, as KEY[:last|rate|sum|mean|min|max].")
    steps: int = setting(100_000, "Env steps over all envs, rounded up to whole rollouts.", low=1)
    num_envs: int = setting(16, "Envs stepped together, over all processes.", low=1)
    rollout_steps: int = setting(128, "Steps of each env between updates.", low=1)
    seed: int = setting(0, "Seeds the envs, the weights and all sampling.", low=0)
    init: str = setting("", "A run, or pretrained:NAME, whose policy to start from.")
    device: str = setting("auto", "A torch device; auto takes CUDA, but not for a small MLP on an external simulator.")
    threads: int = setting(0, "CPU threads for torch; 0 keeps its default.", low=0)
    compile: bool = setting(True, "On CUDA, capture acting, stepping and learning as CUDA graphs.")
    inductor: Literal["auto", "on", "off"] = setting("auto", "Also torch.compile those graphs; auto does in long runs.")
    precision: Literal["float32", "tf32", "bfloat16"] = setting("tf32", "Of the matrix products in learning, on CUDA.")
    deterministic: bool = setting(False, "On CUDA, make runs and resumes repeat bit for bit, at some cost in speed.")
    rehearse: bool = setting(False, "Run on the CPU the code that CUDA would run, replaying recordings of it.")
    max_minutes: float = setting(0.0, "Stop, resumably, after this much training; 0 for no limit.", low=0)
    checkpoint_every: int = setting(0, "Steps between checkpoints; 0 leaves it to checkpoint-minutes.", low=0)
    checkpoint_minutes: float = setting(2.0, "The longest time between checkpoints; 0 for no limit.", low=0)
    eval_every: int = setting(100_000, "Steps between evaluations; 0 evaluates only at the end.", low=0)
    eval_episodes: int = setting(10, "Episodes in an evaluation; 0 for none.", low=0)
    eval_env_kwargs: dict[str, Any] = setting({}, "What overrides env-kwargs in evaluations.")
    task_steps: int = setting(0, "Train on each task of a sequence in turn for this many steps; 0 is off.", low=0)
    preset_schedules: dict[str, Any] = setting({}, "Filled in: the preset's steps, and its schedules that stretch.")
    ema: bool = setting(False, "Keep an exponential moving average (EMA) of the policy's weights, and deploy it.")
    ema_burn_in: int = setting(300, "Gradient steps for which the average is a plain copy.", low=0)
    ema_power: float = setting(0.67, "The t-th step after those has the weight t to minus this power.", 0, 1)
    ema_floor: float = setting(1e-4, "The least weight of a new step in the average.", 0, 1)
    compress: float = setting(
        0.0, "Top-k: send only this fraction of each update, with error feedback; 0 is off.", 0, 1
    )
    compress_momentum: float = setting(0.9, "The decay of the gradient average that compression follows.", 0, 0.999)
    participation: float = setting(1.0, "The probability that a process or client sends in a round.", 1e-6, 1)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.deterministic and self.inductor == "on":
            raise InputError("compiled kernels don't repeat bit for bit, so deterministic can't have inductor on")
        if self.preset_schedules and not all(
            type(value) is int and value > 0
            for value in (self.preset_schedules.get("steps"), *self.preset_schedules.values())
        ):
            raise InputError("preset_schedules must hold `steps` and schedules, each a whole number from 1")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """The config for flat `settings`, those of its plug-ins included. Raises `InputError` for a bad one."""
        known = cls.setting_names()
        for name, value in settings.items():
            if name in cls.constants and value != getattr(cls, name):
                raise InputError(f"the setting {name!r} does not apply to {cls.__name__.removesuffix('Config')}")
            if name not in known and name not in cls.constants:
                raise unknown_name("setting", name, known)
        if "__dataclass_fields__" not in vars(cls) and inspect.get_annotations(cls):
            raise InputError(f"{cls.__name__} adds fields, so it needs @dataclass(kw_only=True)")
        for entry in fields(cls):
            if entry.default is MISSING and entry.default_factory is MISSING:
                raise InputError(f"the field {entry.name!r} of {cls.__name__} needs a default")
            if entry.name in RESERVED_NAMES:
                raise InputError(f"{cls.__name__} can't have a field named {entry.name!r}, which training uses itself")
        config = cls(**keywords_for(cls, settings))
        _check_plug_ins(config, settings)
        return config

    @classmethod
    def setting_names(cls) -> list[str]:
        """Every setting that `from_settings` accepts, whichever plug-ins are chosen."""
        return [*(entry.name for entry in setting_fields(cls)), *plug_in_defaults(cls)]

    @classmethod
    def migrated(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A stored run's settings, with the fields added since and without those removed since."""
        for name in cls.constants:
            if stored.get(name, getattr(cls, name)) != getattr(cls, name):
                warnings.warn(f"the stored {name} = {stored[name]!r} no longer applies, and is ignored", stacklevel=2)
        kept = {name: value for name, value in stored.items() if name not in cls.constants}
        return {**plug_in_defaults(cls), **cls.former_values, **kept}

    def to_settings(self) -> dict[str, Any]:
        """The inverse of `from_settings`."""
        return {entry.name: getattr(part, entry.name) for part in with_plug_ins(self) for entry in setting_fields(part)}

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other values for some settings, which may be its plug-ins'."""
        return self.from_settings({**self.to_settings(), **changes})


def without(*names: str) -> Callable[[type[Value]], type[Value]]:
    """Put under `@dataclass` to drop inherited settings: each becomes a class constant, with no flag and not stored."""

    def drop(cls: Any) -> Any:
        for name in names:
            cls.__annotations__[name] = ClassVar[Any]
            setattr(cls, name, getattr(cls, name, {}))  # a table's default is no class attribute
        cls.constants += names
        return cls

    return drop


def check_fields(config: Any) -> None:
    """Check each `setting` of a dataclass against its type and bounds, and build its plug-ins."""
    hints = get_type_hints(type(config))
    for entry in setting_fields(config):
        value = _coerce(entry.name, getattr(config, entry.name), hints[entry.name])
        low, high = entry.metadata.get("low"), entry.metadata.get("high")
        for number in value if isinstance(value, tuple) else [value]:
            if low is not None and number < low:
                raise InputError(f"{entry.name} must be at least {low}, not {number}")
            if high is not None and number > high:
                raise InputError(f"{entry.name} must be at most {high}, not {number}")
        setattr(config, entry.name, value)
    for entry in plug_in_fields(config):
        choice, kinds, part = entry.metadata["choice"], entry.metadata["kinds"], getattr(config, entry.name)
        if (name := getattr(config, choice)) not in kinds:
            raise unknown_name(choice, name, kinds)
        if type(part) is not kinds[name]:
            part = kinds[name](**keywords_for(kinds[name], part if isinstance(part, Mapping) else {}))
        check_fields(part)
        setattr(config, entry.name, part)


def _check_plug_ins(config: Config, given: Mapping[str, Any]) -> None:
    chosen = set(map(type, with_plug_ins(config)))
    for flag, kind in possible_plug_ins(config):
        for name in kind.unsupported if kind in chosen else ():
            if given.get(name):
                raise InputError(f"{flag} takes no {name}")
        for name in () if kind in chosen else kind.exclusive:
            if name in given and as_number(given[name]) != getattr(kind, name):
                raise InputError(f"{name} needs {flag}")


def merge_env_kwargs(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """`override` wins key by key. Its choice of tasks, by `tasks` or by `split`, replaces the base's whole choice."""
    replaced = (*TASK_SETS, *TASK_FILTERS) if override.keys() & TASK_SETS else ()
    return {key: value for key, value in base.items() if key not in replaced} | dict(override)


def read_toml(path: Path, records: bool = False) -> dict[str, Any]:
    """A config file's settings. With `records`, also the tables that say what wrote it and from which files."""
    try:
        settings = parse_toml(read_text(str(path), "TOML file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    version = as_number(settings.pop("version", FORMAT_VERSION))
    if version != FORMAT_VERSION or isinstance(version, bool):
        raise InputError(f"{path} has format version {version!r}, and this rollhouse reads version {FORMAT_VERSION}")
    return {name: value for name, value in settings.items() if records or name not in RECORDS}


def dump_toml(
    settings: Mapping[str, Any], versions: Mapping[str, str], digests: Mapping[str, str] | None = None
) -> bytes:
    """A `config.toml`, without credentials. TOML has no null, so a table that holds one is stored as JSON text."""
    stored = {name: json.dumps(value) if _holds_null(value) else value for name, value in redacted(settings).items()}
    records = {"versions": versions} | ({"digests": digests} if digests else {})
    return tomli_w.dumps({"version": FORMAT_VERSION, **stored, **records}).encode()


def parse_table(name: str, value: Any) -> dict[str, Any]:
    """A dict of plain data, from a dict or from JSON text."""
    try:
        table = json.loads(value if isinstance(value, str) else json.dumps(value, default=_path_as_text))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} must be JSON data: {error}") from None
    if not isinstance(table, dict):
        raise InputError(f"{name} must be a table of names and values, not {value!r}")
    return table


def _path_as_text(value: Any) -> str:
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _holds_null(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_null, value.values() if isinstance(value, dict) else value))
    return value is None


def _coerce(name: str, value: Any, hint: Any) -> Any:
    kind = get_origin(hint) or hint
    if kind is dict:
        return parse_table(name, value)
    if kind is Literal:
        if isinstance(value, str) and value not in get_args(hint):
            value = next((word for word in get_args(hint) if squash(str(word)) == squash(value)), value)
        if value not in get_args(hint):
            raise InputError(f"{name} must be one of {', '.join(map(repr, get_args(hint)))}, not {value!r}")
        return value
    if kind is tuple and get_args(hint):
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_coerce(name, item, get_args(hint)[0]) for item in items)
    if kind not in (bool, int, float, str):
        raise InputError(
            f"the field {name!r} must be a bool, int, float, str, Literal, tuple[X, ...] or dict, not {hint}"
        )
    if kind is str and hasattr(value, "__fspath__"):
        return value.__fspath__()
    if kind is str and callable(value):
        return name_of(value)
    if hasattr(value, "item") and not getattr(value, "shape", ()):  # a NumPy scalar
        value = value.item()
    value = as_number(value) if kind in (int, float) else value
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and kind in (int, float) and abs(value) <= sys.float_info.max and kind(value) == value:
        return kind(value)
    if kind in (bool, str) and isinstance(value, kind):
        return value
    wanted = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}[kind]
    raise InputError(f"{name} must be {wanted}, not {value!r}")
