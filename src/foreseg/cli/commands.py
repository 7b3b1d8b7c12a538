"""The whole command. `forwarded` passes a command's options to the function of its name."""

from typing import Annotated, Any

from typer import Context, Exit, Option, Typer, echo
from typer.core import TyperCommand, TyperGroup

import foreseg
from foreseg.cli import learning, options, research, using
from foreseg.cli.forwarding import apply_quiet


class _BareFlags:
    """Lists a flag in `--help` without "<bool>", which reads as if it took a value."""

    def get_params(self, context: Any) -> Any:
        parameters = super().get_params(context)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_BareFlags, TyperCommand): ...


class _Group(_BareFlags, TyperGroup): ...


app = Typer(cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for group in (learning, using, research):
    app.add_typer(group.app)
    for command in group.app.registered_commands:
        command.cls = _Command


def _show_version(wanted: bool) -> None:
    if wanted:
        echo(f"foreseg {foreseg.__version__}")
        raise Exit


@app.callback()
def _before_any_command(
    context: Context,
    quiet: options.QUIET = False,
    version: Annotated[
        bool, Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    """Class-incremental semantic segmentation: add classes without old data or forgetting."""
    apply_quiet(context, quiet)
