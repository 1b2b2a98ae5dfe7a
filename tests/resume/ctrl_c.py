"""Usage: ctrl_c FOLDER MOMENT. A run that presses Ctrl-C for its whole process group or console."""

import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader, get_worker_info

from tests.resume.scenarios import BATCH_SIZE, Augmented, Script, after_step

SCRIPT = Script("loader", epochs=1, save_freq=False)
STOPPED = 42


class Pressing(Augmented):
    """Has Ctrl-C pressed while the run is waiting for a worker."""

    def __init__(self, folder, moment):
        self.folder, self.moment, self.rows_read = folder, moment, 0

    def __setstate__(self, state):
        vars(self).update(state)
        if self.moment:
            (self.folder / f"worker {os.getpid()}").touch()
        if self.moment == "start":
            self.press()

    def __getitem__(self, index):
        self.rows_read += 1
        # The first worker's second batch is the third of the pass.
        if self.moment == "batch" and get_worker_info().id == 0 and self.rows_read > BATCH_SIZE:
            wait_for(self.folder / "two steps")
            self.press()
        return super().__getitem__(index)

    def press(self):
        (self.folder / "press").touch()
        wait_for(self.folder / "pressed")


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


def keyboard(folder):
    wait_for(folder / "press")
    time.sleep(0.5)
    os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))
    time.sleep(0.5)
    (folder / "pressed").touch()


def carry(load, worker): ...


def loader(folder, moment=None, context=None):
    # More than a pipe holds, as most data sets are, so the run is still sending it when the worker presses.
    start = partial(carry, bytes(2**20)) if moment == "start" else None
    options = {"num_workers": 2, "multiprocessing_context": context, "worker_init_fn": start}
    return DataLoader(Pressing(folder, moment), BATCH_SIZE, shuffle=True, **options)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    folder, moment = Path(sys.argv[1]), sys.argv[2]
    threading.Thread(target=keyboard, args=(folder,), daemon=True).start()
    try:
        SCRIPT.run(folder, after_step(2, (folder / "two steps").touch), x=loader(folder, moment, "spawn"))
    except KeyboardInterrupt:
        sys.exit(STOPPED)
