"""Which of a model's settings the next step keeps, and which the user may give it."""

from collections.abc import Mapping, Set
from typing import Any

from foreseg.configuration import resolve, resolve_later
from foreseg.errors import ForesegError
from foreseg.methods.base import Method
from foreseg.methods.registry import METHODS
from foreseg.model.folder import Model
from foreseg.runtime.console import log
from foreseg.settings import Scope, Settings


def later_settings(
    parent: Model, method: type[Method], preset: str, layout: str, explicit: Mapping[str, Any]
) -> Settings:
    """The model's own settings, as changed by another method or preset, or `explicit` ones."""
    before, defaults = parent.description, method.defaults(preset, layout)
    if method.name == before.method:
        own = resolve(method.schema, before.settings, {})
        changes = {}
    else:
        own = resolve(method.schema, defaults | _inherited(parent, method, layout), {})
        changes = {name: defaults[name] for name in method.own_defaults(preset, layout)}
    once = {name: method.schema.model_fields[name].default for name in own.names_in(Scope.ONCE)}
    return resolve_later(own, once | (changes if preset == before.preset else defaults), explicit)


def _inherited(parent: Model, method: type[Method], layout: str) -> dict[str, Any]:
    """The settings that carry over to another method: all but the old one's later-step defaults."""
    before, values = parent.description, parent.settings.shared_with(method.schema)
    if former := METHODS.get(before.method):
        defaults = resolve(former.schema, former.defaults(before.preset, layout), {})
        later = defaults.model_dump(include=defaults.names_in(Scope.LATER))
        return {k: v for k, v in values.items() if k not in later or v != later[k]}
    return values


def warn_retired(names: Set[str], method: type[Method]) -> None:
    for name in sorted(names & method.schema.retired()):
        log.warning(f"The method {method.name} does not use {name}, so that setting is ignored.")


def check_known(settings: Mapping[str, Any], method: type[Method]) -> None:
    """Refuse a setting that only other methods have."""
    warn_retired(settings.keys(), method)
    for name in settings.keys() - method.schema.model_fields.keys() - method.schema.retired():
        if others := [m.name for m in METHODS.values() if name in m.schema.model_fields]:
            raise ForesegError(
                f"The method {method.name} has no setting {name!r}. Leave it out, or choose a "
                f"--method that has: {', '.join(others)}."
            )
