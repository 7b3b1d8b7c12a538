"""The whole command. `forwarded` passes a command's options to the function of its name."""

from typing import Annotated

from typer import Context, Exit, Option, Typer, echo

import foreseg
from foreseg.cli import learning, options, research, using
from foreseg.cli.forwarding import apply_quiet

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for group in (learning, using, research):
    app.add_typer(group.app)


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
