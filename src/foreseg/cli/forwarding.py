"""Turns a declaration of options into a command that passes all of them to the Python API."""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Any

from typer import Context

import foreseg
from foreseg.cli.options import QUIET
from foreseg.errors import ForesegError
from foreseg.runtime.console import log_level
from foreseg.runtime.outputs import standard_stream

Command = Callable[..., None]

_COMMON_PARAMETERS = (
    inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context),
    inspect.Parameter("quiet", inspect.Parameter.KEYWORD_ONLY, annotation=QUIET, default=False),
)


def forwarded(**converters: Callable[[Any], object]) -> Callable[[Command], Command]:
    """Give a function that is only a signature and a help text its body, and `--quiet`.

    The body calls the public function of the same name with every parameter that has a value.
    `converters` turn the named parameters into what that function takes.
    """

    def decorate(declaration: Command) -> Command:
        @wraps(declaration)
        def command(context: Context, quiet: bool, **parameters: Any) -> None:
            apply_quiet(context, quiet)
            given = {name: value for name, value in parameters.items() if value not in (None, [])}
            given |= {name: converters[name](given[name]) for name in converters.keys() & given}
            if assignments := given.pop("assignments", None):
                given |= _assigned_settings(assignments, given, parameters)
            if r"\," in given.get("classes", ""):
                given["classes"] = parse_list(given["classes"])
            if any(map(_is_standard_output, given.values())):  # tables would spoil that file
                context.with_resource(redirect_stdout(sys.stderr))
            getattr(foreseg, declaration.__name__)(**given)

        declared = inspect.signature(declaration).parameters.values()
        signature = inspect.Signature([*declared, *_COMMON_PARAMETERS])
        command.__signature__ = signature  # type: ignore[attr-defined]
        return command

    return decorate


def apply_quiet(context: Context, quiet: bool) -> None:
    if quiet:
        context.with_resource(log_level(logging.WARNING))


def parse_list(names: str) -> list[str]:
    """Names with commas between them. A comma within a name has a backslash before it."""
    return [name.replace(r"\,", ",") for name in re.split(r"(?<!\\),", names)]


def parse_values(assignments: list[str]) -> dict[str, Any]:
    """NAME=VALUE pairs whose values are YAML."""
    from foreseg.configuration import parse_assignments

    return parse_assignments(assignments)


def parse_names(pairs: list[str]) -> dict[str, str]:
    """NAME=NAME pairs, as they were typed."""
    names: dict[str, str] = {}
    for left, [right, *more] in parse_groups(pairs).items():
        if more:
            raise ForesegError(f"{left} is given twice: as {left}={right} and {left}={more[0]}.")
        names[left] = right
    return names


def parse_groups(pairs: list[str]) -> dict[str, list[str]]:
    """NAME=NAMES pairs, with all that were given for each NAME."""
    groups: dict[str, list[str]] = {}
    for pair in pairs:
        left, equals, right = pair.partition("=")
        if not equals:
            raise ForesegError(f"Write {pair!r} as two parts with = between them.")
        groups.setdefault(left, []).append(right)
    return groups


def _is_standard_output(value: object) -> bool:
    return isinstance(value, Path) and standard_stream(value) is sys.__stdout__


def _assigned_settings(
    assignments: list[str], given: Mapping[str, Any], declared: Collection[str]
) -> dict[str, Any]:
    """The values of `--set`. Each must be a setting, and not one that an option has `given`."""
    from foreseg.configuration import look_up
    from foreseg.methods.registry import METHODS, find_method

    for label in given.get("method", "").split(","):
        if ".py" in label:  # its settings are known only once it is loaded
            find_method(label.strip().partition(".py")[0] + ".py")
    known = {name for method in METHODS.values() for name in method.schema.model_fields}
    # A file may name a method of the user's, with settings of its own. They are checked later.
    has_file = "config" in given or "study" in given
    assigned = parse_values(assignments)
    for name in assigned:
        if not has_file or name in declared:
            look_up("setting", name, dict.fromkeys(sorted({*known, "method", "preset"})))
        if name in given:
            option = name.replace("_", "-")
            raise ForesegError(f"{name} is given twice: as --{option} and through --set.")
    return assigned
