"""Plug-ins: parts that a setting chooses by name, such as a policy, and that bring settings of their own."""

from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar


@dataclass(kw_only=True)
class PlugIn:
    """The settings of a plug-in. They join the run's flags and `config.toml` only where it is chosen.

    Those of the other plug-ins are accepted and dropped, so that one preset serves every choice.
    """

    # Own settings that are an error, unless at their default, where another plug-in is chosen.
    exclusive: ClassVar[tuple[str, ...]] = ()
    # Settings of the config, or of other plug-ins, that must be off where this one is chosen.
    unsupported: ClassVar[tuple[str, ...]] = ()


def plug_in(choice: str, kinds: Mapping[str, type[PlugIn]]) -> Any:
    """A dataclass field for the settings of whichever of `kinds` the setting named `choice` selects."""
    return field(default=None, metadata={"choice": choice, "kinds": kinds})


def setting_fields(part: Any) -> list[Field[Any]]:
    """The fields of a dataclass, without its plug-ins."""
    return [entry for entry in fields(part) if "kinds" not in entry.metadata]


def plug_in_fields(part: Any) -> list[Field[Any]]:
    """The fields of a dataclass that `plug_in` made."""
    return [entry for entry in fields(part) if "kinds" in entry.metadata]


def with_plug_ins(part: Any) -> Iterator[Any]:
    """`part`, and the plug-ins that it has chosen, at any depth."""
    yield part
    for entry in plug_in_fields(part):
        yield from with_plug_ins(getattr(part, entry.name))


def possible_plug_ins(kind: Any) -> Iterator[tuple[str, type[PlugIn]]]:
    """Each plug-in that `kind` can choose, at any depth, after the flag and value that choose it."""
    for entry in plug_in_fields(kind):
        for name, possible in entry.metadata["kinds"].items():
            yield f"--{entry.metadata['choice'].replace('_', '-')} {name}", possible
            yield from possible_plug_ins(possible)


def plug_in_defaults(kind: Any) -> dict[str, Any]:
    """The default of every setting of the `possible_plug_ins`."""
    return {entry.name: entry.default for _, possible in possible_plug_ins(kind) for entry in setting_fields(possible)}


def keywords_for(kind: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `kind` among flat `settings`. Each plug-in field gets them all, for `check_fields` to build."""
    own = {entry.name: settings[entry.name] for entry in setting_fields(kind) if entry.name in settings}
    return own | {entry.name: settings for entry in plug_in_fields(kind)}
