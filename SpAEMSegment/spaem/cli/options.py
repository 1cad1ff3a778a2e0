"""Options that several commands share, and those that are derived from a `Settings` class."""

import argparse
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, override

from spaem.core.settings import Option, Settings


def add_settings(
    parser: argparse.ArgumentParser,
    settings_class: type[Settings],
    title: str = "settings",
    reserved_names: Collection[str] = (),
) -> None:
    """Add an option for each setting. One in `reserved_names` is prefixed with the name of `settings_class`."""
    group, defaults = parser.add_argument_group(title), settings_class()
    class_prefix = settings_class.__name__.removesuffix("Settings").lower() + "-"
    for name, option in settings_class.options().items():
        default = getattr(defaults, name)
        group.add_argument(
            f"--{class_prefix if name in reserved_names else ''}{name.replace('_', '-')}",
            dest=_get_destination(settings_class, name),
            default=argparse.SUPPRESS,
            help=_format_help(option, default),
            **_get_parsing_keywords(name, option, default),
        )


def get_specified_settings(arguments: argparse.Namespace, settings_class: type[Settings]) -> dict[str, Any]:
    """Return, by name, the settings that the command line gives."""
    destinations = {name: _get_destination(settings_class, name) for name in settings_class.options()}
    return {name: getattr(arguments, key) for name, key in destinations.items() if key in arguments}


def parse_settings[SettingsT: Settings](arguments: argparse.Namespace, settings_class: type[SettingsT]) -> SettingsT:
    return settings_class.from_dict(get_specified_settings(arguments, settings_class))


def parse_finite_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number")
    return value


class SpacingAction(argparse.Action):
    @override
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if len(values) not in (2, 3):
            parser.error(f"{option_string} takes a pixel's width and height and, for a stack, the step")
        setattr(namespace, self.dest, values)


def add_spacing(parser: argparse.ArgumentParser, effect: str = "replacing a file's own value is flagged") -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--spacing", type=parse_finite_number, nargs="+", action=SpacingAction, metavar="MM",
        help=f"the true width and height of a pixel and, for a stack, the step between slices; {effect}",
    )  # fmt: skip
    group.add_argument(
        "--step", type=parse_finite_number, nargs=1, dest="spacing", metavar="MM",
        help="the step between parallel slices alone, for a sweep whose pixels are calibrated",
    )  # fmt: skip


def add_series(parser: argparse.ArgumentParser, is_multichannel: bool = False) -> None:
    help_text = "the number, UID or description of the series to use in a DICOM directory that has several"
    parser.add_argument(
        "--series", action="append", default=[], metavar="SERIES",
        help=f"{help_text}; repeat for each channel" if is_multichannel else help_text,
    )  # fmt: skip


def add_prior(parser: argparse.ArgumentParser, default_description: str) -> None:
    help_text = f"a .npz from `spaem prior`, or a 0-1 volume in world coordinates; by default {default_description}"
    parser.add_argument("--prior", type=Path, help=help_text)


def add_segments(parser: argparse.ArgumentParser, source_description: str = "the reference labels") -> None:
    parser.add_argument(
        "--segment", action="append", default=[], metavar="NAME",
        help=f"use only this segment, structure or label value of {source_description}; repeat for several",
    )  # fmt: skip


def _get_destination(settings_class: type[Settings], name: str) -> str:
    return f"{settings_class.__name__}.{name}"


def _format_help(option: Option, default: object) -> str:
    notes = [option.unit] if option.unit else []
    if default is not None and option.value_type is not bool:
        notes.append(f"default {' '.join(map(str, default)) if isinstance(default, tuple) else default}")
    return (f"{option.help} ({'; '.join(notes)})" if notes else option.help).replace("%", "%%")


def _get_parsing_keywords(name: str, option: Option, default: object) -> dict[str, Any]:
    if option.value_type is bool:
        return {"action": argparse.BooleanOptionalAction if default else "store_true"}
    keywords: dict[str, Any] = {"nargs": "+", "action": "extend"} if option.is_multivalued else {}
    if option.choices:
        return keywords | {"type": str.lower, "choices": option.choices}
    return keywords | {"type": option.value_type, "metavar": (option.unit or name.split("_")[0]).upper()}
