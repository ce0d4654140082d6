"""Ends a job early: on a signal, when its launcher exits, or when another rank hangs."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from itertools import takewhile
from typing import Any, Self

import psutil

from greyreid.cluster.exit_codes import LOST_RANK
from greyreid.cluster.training.process_group import AsyncStopFlag
from greyreid.core.runtime import ranks

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_LAUNCHERS = {"deepspeed", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run"}
_MONITOR_INTERVAL_SECONDS = 0.5


class Watchdog:
    """A context manager that turns signals into a stop request, which all ranks poll together.

    With several ranks, it exits the process if `timeout` seconds pass between two polls.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._stop_requested = timeout, False
        self._last_poll_time: float | None = None
        self._pending_flag: AsyncStopFlag | None = None
        self._exit_event = threading.Event()
        self._previous_handlers: dict[signal.Signals, Any] = {}
        # `deepspeed` does not forward signals to the ranks, so they monitor it themselves.
        self._launchers = list(takewhile(_is_launcher, psutil.Process().parents()))

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                number: signal.signal(number, self._request_stop) for number in _STOP_SIGNALS
            }
        threading.Thread(
            target=self._monitor_job, args=[ranks.get_world_size()], daemon=True
        ).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_event.set()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def poll_stop(self) -> bool:
        """Return whether any rank has a stop request, and restart the timeout. This blocks."""
        should_stop = AsyncStopFlag(self._stop_requested).wait_for_result()
        self._last_poll_time = time.monotonic()
        return should_stop

    def poll_stop_async(self) -> bool:
        """Like `poll_stop`, but with several ranks the result lags by one call, to avoid a wait."""
        previous_flag, self._pending_flag = self._pending_flag, AsyncStopFlag(self._stop_requested)
        flag = previous_flag if ranks.get_world_size() > 1 else self._pending_flag
        should_stop = flag is not None and flag.wait_for_result()
        self._last_poll_time = time.monotonic()
        return should_stop

    def pause_timeout(self) -> None:
        """Suspend the timeout until the next poll."""
        self._last_poll_time = None

    def _request_stop(self, signal_number: int, _: object) -> None:
        if self._stop_requested and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self._stop_requested = True

    def _monitor_job(self, world_size: int) -> None:
        while not self._exit_event.wait(_MONITOR_INTERVAL_SECONDS):
            if not all(map(_is_alive, self._launchers)):
                self._stop_requested = True
            last_poll_time = self._last_poll_time
            if world_size == 1 or last_poll_time is None:
                continue
            if time.monotonic() - last_poll_time > self._timeout:
                # The main thread is blocked in a collective, where it cannot receive an exception.
                with suppress(OSError):
                    reason = f"no progress in cluster.timeout={self._timeout:g} s"
                    print(f"greyreid: {reason}; another rank has exited or hangs", file=sys.stderr)
                os._exit(LOST_RANK)


def _is_launcher(process: psutil.Process) -> bool:
    try:
        return any(os.path.basename(argument) in _LAUNCHERS for argument in process.cmdline()[:4])
    except psutil.Error:
        return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
