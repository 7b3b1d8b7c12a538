"""Merges a preset, a model's saved settings, a config file and options into one `Settings`."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from foreseg.errors import ForesegError, validation_faults
from foreseg.runtime.files import decode_text
from foreseg.settings import Scope, Settings

S = TypeVar("S", bound=Settings)
T = TypeVar("T")

_SHORT_SCHEDULE = {
    "classifier_lr_factor": 3,
    "one_class_alpha": 100,
    "warm_up": 0.1,
    "ample_share": 0.15,
    "max_prior_shift": 1.5,
    "max_gradient_norm": 10,
    "freeze_norm": True,
}
"""What every method gets in the short presets, whose later steps are about a ninth as long."""

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "batch_size": 16,
        "iterations": None,
        "iterations_per_class": None,
        "classifier_lr_factor": 1,
        "one_class_alpha": 25,
        "warm_up": 0,
        "ample_share": 0,
        "max_prior_shift": 0,
        "max_gradient_norm": None,
        "freeze_norm": False,
        "other_images": True,
    },
    "small": {
        "backbone": "resnet18.tv_in1k",
        "atrous_rates": (4, 8, 12),
        "crop": 320,
        "image_size": 448,
        "batch_size": 16,
        "iterations": 1200,
        "iterations_per_class": 75,
        "other_images": False,
        **_SHORT_SCHEDULE,
    },
    "cpu": {
        "backbone": "resnet18.tv_in1k",
        "atrous_rates": (2, 4, 6),
        "head_width": 128,
        "crop": 192,
        "image_size": 272,
        "batch_size": 8,
        "iterations": 800,
        "iterations_per_class": 50,
        "anchors": 128,
        "other_images": False,
        **_SHORT_SCHEDULE,
    },
}
"""A preset may name settings of any method; those that the chosen one lacks do not apply."""

_PAPER_EPOCHS = {"ade20k": 60}
_LENGTHS = "iterations", "iterations_per_class", "published_length"
"""These set a step's length, so an explicit `epochs` resets them."""


def look_up(kind: str, name: object, known: Mapping[str, T]) -> T:
    """`known[name]`, or an error that suggests what was meant."""
    if isinstance(name, str) and name in known:
        return known[name]
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ForesegError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known)}.")


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read "name=value" pairs. A value is YAML, so `false`, `null` and `[2, 4]` work."""
    values = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise ForesegError(f"Write a setting as name=value, not as {assignment!r}.")
        values[name.strip().replace("-", "_")] = _load_yaml(value, f"The value of {name}")
    return values


def explicit_values(config: str | Path | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The config file's values, overridden by those given directly."""
    if config is None:
        return dict(given)
    try:
        text = decode_text(Path(config).read_bytes(), config)
    except OSError as error:
        raise ForesegError(f"Cannot read the config file {config}: {error.strerror}.") from error
    values = _load_yaml(text, f"The config file {config}") or {}
    if not isinstance(values, dict):
        raise ForesegError(f"The config file {config} must hold lines of the form 'name: value'.")
    return {**values, **given}


def _load_yaml(text: str, what: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ForesegError(f"{what} is not valid YAML: {error}") from error


def preset_values(preset: str, layout: str) -> dict[str, Any]:
    values = dict(look_up("preset", preset, PRESETS))
    if preset == "paper" and layout in _PAPER_EPOCHS:
        values["epochs"] = _PAPER_EPOCHS[layout]
    return values


def resolve(schema: type[S], defaults: Mapping[str, Any], explicit: Mapping[str, Any]) -> S:
    """Settings in which every `explicit` value holds, and `defaults` fill in the rest."""
    explicit = {name: explicit[name] for name in explicit if name not in schema.retired()}
    for name in explicit:
        look_up("setting", name, schema.model_fields)
    values = {name: value for name, value in defaults.items() if name in schema.model_fields}
    if "epochs" in explicit:
        values = {name: value for name, value in values.items() if name not in _LENGTHS}
    values |= {name: str(v) if isinstance(v, Path) else v for name, v in explicit.items()}
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise ForesegError(f"Bad setting {validation_faults(error)}") from error


def resolve_later(own: S, preset: Mapping[str, Any], explicit: Mapping[str, Any]) -> S:
    """Settings for a later step: a model's `own`, then a `preset`'s, then `explicit` ones."""
    fixed = own.names_in(Scope.FIRST)
    changes = {name: value for name, value in preset.items() if name not in fixed}
    settings = resolve(type(own), own.model_dump() | changes, explicit)
    for name in sorted(fixed & explicit.keys()):
        schedule = name in ("lr", "iterations")
        if schedule or getattr(settings, name) != getattr(own, name):
            advice = " Use later_lr, and epochs or iterations_per_class." if schedule else ""
            raise ForesegError(
                f"{name} belongs to the first step; this model's is {getattr(own, name)!r}.{advice}"
            )
    return settings
