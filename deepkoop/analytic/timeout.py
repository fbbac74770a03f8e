"""Symbolic steps with a timeout.

SymPy has no timeout, and an alarm signal reaches only the main thread. So each step runs in its
own thread, and an asynchronous exception interrupts it at the timeout.

A worker process starts too slowly. Forking is unavailable on Windows and unsafe on macOS, and a
spawned worker needs 3.8 s of CPU time to import this package (0.55 s for SymPy alone), at first use
and again after each timeout. A whole call of ``integrating_factor``, ``linearize`` or
``match_equations`` with a closed form takes 0.2 to 0.5 s.
"""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from traceback import walk_stack
from typing import TypeVar

from deepkoop.validation import check_positive

Result = TypeVar("Result")

DEFAULT_TIMEOUT = 4.0  # Seconds. A step that succeeds at all nearly always does so within one.
# Seconds for an interrupted step to clean up, and the interrupts after which it is abandoned.
CLEANUP_TIMEOUT, MAX_INTERRUPTS = 0.25, 20


class _TimeoutInterrupt(BaseException):
    """Not an Exception, which SymPy would catch in order to try its next method."""


def run_with_timeout(step: Callable[[], Result], seconds: float = DEFAULT_TIMEOUT) -> Result | None:
    """Return the result of a symbolic step; None if it raises or exceeds ``seconds``."""
    results: list[Result] = []

    def run_step() -> None:
        with suppress(Exception, _TimeoutInterrupt):  # SymPy fails with errors of every kind.
            results.append(step())

    seconds = check_positive("seconds", seconds)
    worker = Thread(target=run_step, name="deepkoop-symbolic", daemon=True)
    worker.start()
    try:
        worker.join(seconds)
    finally:
        for _ in range(MAX_INTERRUPTS):
            if not results:
                _interrupt_thread(worker, run_step)
            worker.join(CLEANUP_TIMEOUT)
    return results[0] if results else None


def _interrupt_thread(worker: Thread, target: Callable[[], None]) -> None:
    frame = sys._current_frames().get(thread_id := worker.ident or 0)
    if frame is None or not worker.is_alive():
        return
    stack = [caller.f_code for caller, _ in walk_stack(frame)]
    # SymPy imports its modules lazily, and a partial import would outlive this step.
    if target.__code__ in stack and not any("importlib" in code.co_filename for code in stack):
        exception = ctypes.py_object(_TimeoutInterrupt)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), exception)
