"""Spawns processes that Ctrl-C does not reach.

A spawned worker takes seconds to get to any code of ours. If it dies before it has read its data set, Python
waits for ever to send the rest.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform == "win32":
    import _winapi
    from multiprocessing import popen_spawn_win32
    from types import SimpleNamespace
    from typing import Any

    def _create_in_own_group(*arguments: Any) -> Any:
        settings = list(arguments)
        settings[5] |= _winapi.CREATE_NEW_PROCESS_GROUP
        return _winapi.CreateProcess(*settings)

    @contextmanager
    def spawning_out_of_reach() -> Iterator[None]:
        # multiprocessing takes no flags. Ignoring Ctrl-C here would be inherited too, but would lose it.
        calls = SimpleNamespace(**vars(_winapi) | {"CreateProcess": _create_in_own_group})
        vars(popen_spawn_win32)["_winapi"] = calls
        try:
            yield
        finally:
            vars(popen_spawn_win32)["_winapi"] = _winapi

else:
    import signal
    from multiprocessing import resource_tracker

    @contextmanager
    def spawning_out_of_reach() -> Iterator[None]:
        resource_tracker.ensure_running()  # its start would lift the mask, which children inherit
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
