"""What the benchmark scripts share: their arguments, their result files, and timing a command."""

import argparse
import contextlib
import io
import json
import os
import runpy
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from pages import RESULTS, markdown_table, read_table

import foreseg
from foreseg.runtime.files import write_file
from foreseg.runtime.hardware import Hardware

Cell = str | int | float | dict[str, float] | None
"""A label, a figure, the result of `mean_and_sd` or `mean_and_range`, or nothing."""
Row = dict[str, Cell]
"""Cells by their column's heading. The leading cells name the row."""


def parser_for(description: str, *paths: str) -> argparse.ArgumentParser:
    """A parser with the positional `paths`, and the options that `write_table` reads."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in paths:
        parser.add_argument(name, type=Path)
    parser.add_argument("--name", help="of the table; default: the script's and the data folder's")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder for its JSON")
    return parser


def mean_and_sd(values: Sequence[float]) -> Cell:
    if len(values) == 1:
        return values[0]
    return {"mean": statistics.mean(values), "sd": statistics.stdev(values)}


def mean_and_range(values: Sequence[float]) -> Cell:
    if len(values) == 1:
        return values[0]
    return {"mean": statistics.mean(values), "min": min(values), "max": max(values)}


def write_table(
    options: argparse.Namespace,
    rows: Sequence[Row],
    *,
    part: str = "",
    digits: Mapping[str, int] | None = None,
    note: str = "",
    hardware: Hardware | None = None,
    show: bool = True,
) -> None:
    """Write `<results>/<name>.json` with a record of the run, and `show` the table.

    Figures keep one decimal, or the `digits` of their column. `part` ends the name, for a script
    with several tables. `hardware` is needed where the script did not use the default.
    """
    script = Path(sys.argv[0]).stem.replace("_", "-")
    data = options.data.name.lower() if "data" in options else ""
    name = "-".join(filter(None, [options.name or "-".join(filter(None, [script, data])), part]))
    table = {
        "source": "script",
        "command": _command(options),
        **describe_run(hardware),
        "note": note,
        "rows": [
            {column: _rounded(cell, (digits or {}).get(column, 1)) for column, cell in row.items()}
            for row in rows
        ],
    }
    path = options.results / f"{name}.json"
    write_file(path, f"{json.dumps(table, indent=2, ensure_ascii=False)}\n".encode())
    if show:
        print(f"{markdown_table(read_table(path)['rows'])}\n\nWrote {path}.")


def describe_run(hardware: Hardware | None = None) -> dict[str, str]:
    hardware = hardware or Hardware.choose()
    if hardware.is_gpu:
        processor = torch.cuda.get_device_name(hardware.device)
    else:
        threads = torch.get_num_threads()
        name = torch.cpu.get_capabilities()["cpu_name"]
        processor = f"{name}, {threads} {'thread' if threads == 1 else 'threads'}"
    return {
        "version": foreseg.__version__,
        "commit": _commit(),
        "processor": processor,
        "precision": "bf16" if hardware.dtype == torch.bfloat16 else "fp32",
    }


def _commit() -> str:
    git = "git", "describe", "--always", "--dirty", "--exclude=*"
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        found = subprocess.run(git, cwd=Path(__file__).parent, capture_output=True, check=True)
        return found.stdout.decode().strip()
    return "an unknown commit"


def _command(options: argparse.Namespace) -> str:
    """The command line, with each path cut down to its last name in capitals."""
    values = [v for value in vars(options).values() for v in _as_list(value)]
    paths = {value for value in values if isinstance(value, Path)}

    def shown(word: str) -> str:
        option, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        return option + equals + Path(value).name.upper() if Path(value) in paths else word

    return shlex.join(["python", f"benchmarks/{Path(sys.argv[0]).name}", *map(shown, sys.argv[1:])])


def _as_list(value: object) -> list:
    return value if isinstance(value, list) else [value]


def _rounded(cell: Cell, digits: int) -> Cell:
    if isinstance(cell, dict):
        return {key: _rounded(value, digits) for key, value in cell.items()}
    return round(float(cell), digits or None) if isinstance(cell, float) else cell


def model_label(model: foreseg.Model) -> str:
    method, backbone = model.description.method, model.settings.backbone
    return f"`{method}` on `{backbone}`, {len(model.classes) - 1} classes"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, which also holds foreseg's caches so that they start empty."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, FORESEG_CACHE=f"{folder}/cache"),
    ):
        yield Path(folder)


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gib: float


# A child process starts with its parent's peak memory, so a small go-between runs the command.
_MEASURE = """import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)
sys.exit(bool(status))"""


def measure(program: str, *arguments: object) -> Usage:
    """Run "foreseg" or a Python file in a new process, start-up included. Needs Linux."""
    target = ["-m", "foreseg"] if program == "foreseg" else [program]
    command = [sys.executable, "-c", _MEASURE, sys.executable, *target, *map(str, arguments)]
    return Usage(*map(float, subprocess.check_output(command).split()))


def usage_row(label: str, program: str, *arguments: object) -> Row:
    usage = measure(program, *arguments)
    return {"command": label, "seconds": usage.seconds, "peak GiB": usage.peak_gib}


def run_in_process(program: str, *arguments: object) -> str:
    """Run "foreseg" or a Python file in this process, and return all that it printed."""
    output = io.StringIO()
    with (
        patch.object(sys, "argv", [program, *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            if program == "foreseg":
                runpy.run_module("foreseg", run_name="__main__")
            else:
                runpy.run_path(program, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                last = output.getvalue().strip().rpartition("\n")[2]
                raise RuntimeError(f"{last}\nfrom {sys.argv}:\n{output.getvalue()}") from stop
    return output.getvalue()
