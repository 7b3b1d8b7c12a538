"""Check and time foreseg on a GPU, in under eight minutes, with generated data and no network.

    python benchmarks/gpu.py

It runs every method and command, and compares each with the CPU and with eager mode. It then times
the default model's commands, and the training iteration beside the plain loop. A failure, a crash
or a hang costs one row, the tables are written after each row, and the exit status is 1 unless
every row passed. `--device cpu` runs it at a tiny size, which tests the script and times nothing
of interest. It needs Linux and pytest.
"""

import argparse
import gc
import logging
import os
import re
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import train_step
from gpu_checks import FROM_CPU, FROM_EAGER, Bench, Check, checks
from harness import Row, measure, parser_for, scratch_folder, write_table
from worker import CallError, Worker

import foreseg
from foreseg.runtime.console import log, log_level
from foreseg.runtime.grouping import grouped
from foreseg.runtime.hardware import Hardware
from foreseg.runtime.threads import worker_count
from foreseg.testing.tiny import NEW, OLD, tiny

PASSED, NOT_RUN = "passed", "not run"
TOLERANCE = 5
"""The largest difference, in percent, that passes. Rounding grows over a step's iterations."""
CHECKS_SHARE = 0.3
"""Of the time, after which no check starts until the timings are done."""
SECONDS_EACH = {"checks": 100, "commands": 60, "iteration": 180}
"""After these, a row of each table counts as hung."""
TARGET_RATIOS = {"first_step": 2.3, "distillation_voc": 3, "distillation_ade": 7, "prelearn": 1.6}
TARGET_SECONDS = {"add": 10}
DIGITS = {FROM_CPU: 3, FROM_EAGER: 3, **train_step.DIGITS}


def time_iteration(case: str, bench: Bench, work: Path) -> Row:
    hardware = Hardware.choose(bench.device)
    samples = train_step.jpeg_samples(work / "data", 128 if hardware.is_gpu else 4)
    small = {k: v for k, v in tiny(train_step.CASES[case][0]).items() if k != "method"}
    repeats, settings = (10, {}) if hardware.is_gpu else (1, small)
    gc.collect()  # the last case's networks would count towards the peak
    with hardware.in_use():
        return train_step.measure(case, samples, hardware, repeats, **settings)


def time_command(name: str, bench: Bench, work: Path) -> Row:
    """In a new process and with empty caches. The model has seen none of the images."""
    on_gpu, first = bench.device != "cpu", work / "first"
    settings = {"weights": "random"} if on_gpu else tiny("closed-form")
    foreseg.train(bench.scenes, first, classes=OLD, device=bench.device, **settings)
    count = {"add": 50, "predict": 500}[name] if on_gpu else 4
    train_step.jpeg_samples(data := work / "data", count)
    given = [data, "--classes", NEW] if name == "add" else [data / "images" / "train"]
    usage = measure("foreseg", name, first, *given, "--out", work / "out", "--device", bench.device)
    return {"images": count, "command s": usage.seconds}


def attempt(check: Check, bench: Bench, threads: int) -> Row:
    """Runs in a worker. Falling back to eager mode counts as a failure."""
    work, faults = Path(tempfile.mkdtemp(dir=bench.folder)), []

    def note_fallback(record: logging.LogRecord) -> bool:
        if "training is slower" in record.getMessage():
            faults.append(record.getMessage())
        return record.levelno >= logging.ERROR  # tiny models earn many warnings

    torch.set_num_threads(threads)
    with (
        log_level(logging.WARNING),
        patch.dict(os.environ, FORESEG_CACHE=str(work / "cache")),
        patch("torch._inductor.config.compile_threads", threads),
        patch.object(log, "filters", [note_fallback]),
        (work / "output.txt").open("w") as output,
        redirect_stdout(output),
    ):
        row = check(bench, work)
    if bench.device != "cpu":
        torch.cuda.synchronize(bench.device)  # a kernel's error belongs to this row
    if not all(row.get(column, 0) <= TOLERANCE for column in (FROM_CPU, FROM_EAGER)):
        faults.append(f"Differs by over {TOLERANCE}%.")
    return row | {"result": faults[0] if faults else PASSED}


@dataclass
class Task:
    table: str
    check: Check
    row: Row
    """Its label and any target. The outcome is added to it."""

    @property
    def label(self) -> str:
        return next(iter(self.row.values())).replace("`", "")


def all_tasks(on_gpu: bool) -> list[Task]:
    tasks = [Task("checks", check, {"check": label}) for label, check in checks(on_gpu).items()]
    for name in "add", "predict":
        row = {"command": f"`{name}`, timed", "target s": TARGET_SECONDS.get(name)}
        tasks.append(Task("commands", partial(time_command, name), row))
    for case in train_step.CASES:
        row = {"case": case, "target ratio": TARGET_RATIOS.get(case)}
        tasks.append(Task("iteration", partial(time_iteration, case), row))
    for task in tasks:
        task.row["result"] = NOT_RUN
    return sorted(tasks, key=lambda task: None in task.row.values())  # those with no target last


@dataclass
class Session:
    options: argparse.Namespace
    hardware: Hardware
    bench: Bench
    tasks: Sequence[Task]
    deadline: float
    """By `time.monotonic`."""
    writing: threading.Lock = field(default_factory=threading.Lock)

    def run(self, tables: Sequence[str], workers: int, last_start: float) -> None:
        """Those tasks of `tables` that have not run, on `workers` processes at once."""
        waiting = deque(t for t in self.tasks if t.table in tables and t.row["result"] == NOT_RUN)
        threads = max(1, worker_count() // workers)

        def work(_: int) -> None:
            with closing(Worker()) as worker, suppress(IndexError):  # when none is left
                while time.monotonic() < last_start:
                    self._run_one(waiting.popleft(), worker, threads)

        with ThreadPoolExecutor(workers) as pool:
            try:
                list(pool.map(work, range(workers)))
            finally:
                waiting.clear()  # after Ctrl-C

    def _run_one(self, task: Task, worker: Worker, threads: int) -> None:
        start = time.monotonic()
        seconds = max(0, min(SECONDS_EACH[task.table], self.deadline - start))
        try:
            outcome = worker.call(partial(attempt, task.check, self.bench, threads), seconds)
        except CallError as error:
            outcome = {"result": str(error)}
        with self.writing:
            print(f"{task.table} / {task.label}: {outcome['result']}", flush=True)
            without_folders = re.sub(r"(?<![\w.])/\S*/", "", outcome["result"])
            task.row |= outcome | {"result": without_folders.replace("|", "/")}
            task.row["took s"] = time.monotonic() - start
            self.write(show=False)

    def write(self, show: bool) -> None:
        for table, tasks in grouped(self.tasks, lambda task: task.table).items():
            rows, part = [task.row for task in tasks], f"{table}-{self.hardware.device.type}"
            details = {"digits": DIGITS, "hardware": self.hardware, "show": show}
            write_table(self.options, rows, part=part, **details)


def main() -> None:
    start = time.monotonic()
    parser = parser_for(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=450, help="the time for all rows")
    parser.add_argument("--only", metavar="REGEX", default="", help="the labels of the rows to run")
    options = parser.parse_args()
    try:
        hardware = Hardware.choose(options.device)
    except foreseg.ForesegError as error:
        parser.error(str(error))
    tasks = [task for task in all_tasks(hardware.is_gpu) if re.search(options.only, task.label)]
    if not tasks:
        parser.error(f"No row's label matches {options.only!r}.")
    workers = max(1, worker_count() // 2)
    if hardware.is_gpu:
        workers = max(1, min(workers, hardware.gpu_bytes // 2**32))
    with scratch_folder() as work, patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        bench, deadline = Bench(str(hardware.device), work), start + options.seconds
        bench.write_data()
        session = Session(options, hardware, bench, tasks, deadline)
        session.write(show=False)
        session.run(["checks"], workers, start + CHECKS_SHARE * options.seconds)
        session.run(["commands", "iteration"], 1, deadline)  # timings have the machine alone
        session.run(["checks"], workers, deadline)
    session.write(show=True)
    if failed := sum(task.row["result"] != PASSED for task in tasks):
        sys.exit(f"{failed} of {len(tasks)} rows did not pass.")


if __name__ == "__main__":
    main()
