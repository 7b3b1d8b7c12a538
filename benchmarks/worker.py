"""A process that runs calls for another, which then outlives any crash or hang in them."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from foreseg.errors import first_line


class CallError(Exception):
    """A call raised, crashed or ran out of time."""


class Worker:
    """Keeps its process from call to call, but not after a failure, which may have spoilt CUDA."""

    def __init__(self) -> None:
        self._process = self._pipe = None

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """`function()`, which has `seconds` to return, the process's start included."""
        if self._process is None:
            self._start()
        try:
            self._pipe.send(function)
            in_time = self._pipe.poll(seconds)
            fault, result = self._pipe.recv() if in_time else (f"Cut off at {seconds:.0f} s.", None)
        except (EOFError, ConnectionError):
            self._process.join(1)
            fault = f"Crashed with status {self._process.exitcode}."
        if fault:
            self.close()
            raise CallError(fault)
        return result

    def close(self) -> None:
        """End the process, and any that it started."""
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()  # it may not have had its own group yet
            self._process.join(5)
            self._pipe.close()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs])
        self._process.start()
        theirs.close()


def _serve(pipe: Connection) -> None:
    os.setsid()
    with suppress(EOFError, ConnectionError):  # the caller has gone
        while True:
            pipe.send(_outcome(pipe.recv()))


def _outcome(function: Callable[[], Any]) -> tuple[str | None, Any]:
    try:
        return None, function()
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {first_line(error)}", None
