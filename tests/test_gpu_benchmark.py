"""The parts of benchmarks/gpu.py that must hold when a check goes wrong."""

import json
import os
import time
from argparse import Namespace
from contextlib import closing
from functools import partial

import gpu
import gpu_checks
import pytest
import torch
import typer
from worker import CallError, Worker

from foreseg.cli import app
from foreseg.runtime.console import log
from foreseg.runtime.hardware import Hardware


def test_a_worker_is_replaced_after_an_error_a_crash_and_a_hang():
    faults = {
        "ValueError: invalid literal": (partial(int, "x"), 60),
        "Crashed with status 7": (partial(os._exit, 7), 60),
        "Cut off at 0 s": (partial(time.sleep, 600), 0.1),
    }
    with closing(Worker()) as worker:
        for message, (function, seconds) in faults.items():
            process = worker.call(os.getpid, 60)
            assert worker.call(os.getpid, 60) == process
            with pytest.raises(CallError, match=message):
                worker.call(function, seconds)
            with pytest.raises(ProcessLookupError):
                os.kill(process, 0)


def test_each_row_is_written_as_it_ends_and_a_failure_costs_only_its_own(tmp_path, monkeypatch):
    def results():
        rows = json.loads((tmp_path / "t-checks-cpu.json").read_bytes())["rows"]
        return [row["result"] for row in rows]

    def crash(*_):
        raise CallError(f"No {tmp_path}/a.png | b")

    def check_written(*_):
        assert results() == ["No a.png / b", "not run", "not run", "not run"]
        return {gpu.FROM_CPU: 4.9}

    checks = (
        crash,
        check_written,
        lambda *_: {gpu.FROM_EAGER: float("nan")},
        lambda *_: log.warning("No CUDA graph, so training is slower.") or {},
    )
    monkeypatch.setattr(Worker, "call", lambda _, function, seconds: function())
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    tasks = [gpu.Task("checks", check, {"check": "x", "result": "not run"}) for check in checks]
    options, bench = Namespace(name="t", results=tmp_path), gpu.Bench("cpu", tmp_path)
    session = gpu.Session(options, Hardware.choose(), bench, tasks, time.monotonic() + 60)
    session.run(["checks"], 1, last_start=time.monotonic())
    assert [task.row["result"] for task in tasks] == ["not run"] * 4
    session.run(["checks"], 1, session.deadline)
    assert results()[1:] == [
        "passed",
        "Differs by over 5%.",
        "No CUDA graph, so training is slower.",
    ]


def test_models_differ_by_their_share_of_what_training_changed(monkeypatch):
    def model(moved, new):
        weights = {"frozen": [1e3], "moved": [100, moved], "new": new}
        return {name: torch.tensor(values).double() for name, values in weights.items()}

    monkeypatch.setattr(gpu_checks, "_weights", lambda weights: weights)
    before, theirs = model(100, [1]), model(104, [30, 40])
    assert gpu_checks.weights_apart(theirs, theirs, before) == 0
    assert gpu_checks.weights_apart(model(105, [30, 41]), theirs, before) == pytest.approx(25)
    assert gpu_checks.weights_apart(model(104, [30, 41]), theirs, before) == pytest.approx(2)


def test_every_command_that_takes_a_device_is_checked():
    commands = typer.main.get_command(app).commands
    on_device = {name for name, c in commands.items() if "device" in {p.name for p in c.params}}
    assert on_device == {line.split()[0] for _, line, _ in gpu_checks.COMMANDS.values()}
