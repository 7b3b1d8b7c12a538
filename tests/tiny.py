"""The package's own test helpers, and those for the command line."""

import subprocess
import sys

from foreseg.testing.tiny import NEW, OLD, assert_same_model, begun, split_of, tensors_of, tiny

__all__ = ["NEW", "OLD", "assert_same_model", "begun", "split_of", "tensors_of", "tiny"]


def flags(settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]


def command(*arguments, launcher=(sys.executable, "-m", "foreseg")):
    return subprocess.run(
        [*launcher, *map(str, arguments)], capture_output=True, text=True, timeout=240
    )
