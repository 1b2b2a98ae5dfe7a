import contextlib
import gc
import multiprocessing
import os
import sys
import time

import pytest
import torch
from torch.utils.data import DataLoader

from tests.resume.scenarios import SOURCES, Augmented, Crash, Cut, Script, X, Y, after_step


def live_objects():
    gc.collect()
    everything = gc.get_objects()
    return len(everything), sum(type(one) is torch.Tensor for one in everything)


def test_objects_do_not_pile_up_over_steps():
    class Count(Cut):
        def on_step(self, phase, batch, read_logs):
            if batch in (300, 1300):
                self.seen.append(live_objects())

    count = Count(hooks=())
    Script().model().fit(X.repeat(70, 1), Y.repeat(70), 2, verbose=0, callbacks=[count])
    (objects, tensors), (later_objects, later_tensors) = count.seen
    # Metrics hold back a bounded number of batches, so a leak is one object or more for every step.
    assert later_objects - objects < 1000
    assert later_tensors - tensors < 1000


def test_objects_do_not_pile_up_over_evaluations():
    model, counts = Script().model(), []
    for _ in range(2):
        for _ in range(50):
            model.evaluate(X, Y, verbose=0)
        counts.append(live_objects())
    assert counts[1][0] - counts[0][0] < 50
    assert counts[1][1] == counts[0][1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("step", [None, 2])
@pytest.mark.parametrize("steps_per_epoch", [None, 2])
def test_no_worker_or_open_file_is_left_behind(tmp_path, step, steps_per_epoch):
    def open_files():
        return len(os.listdir("/proc/self/fd"))

    list(SOURCES["workers"](False)["x"])  # torch keeps a few descriptors from its first workers on
    workers, files = set(multiprocessing.active_children()), open_files()
    script = Script("workers", watchers=True, validate=True, steps_per_epoch=steps_per_epoch, epochs=2)
    # The exception stays alive, as it does in a notebook, and with it every frame of the run.
    with pytest.raises(Crash) if step else contextlib.nullcontext() as caught:
        script.run(tmp_path, after_step(step))
    assert set(multiprocessing.active_children()) <= workers
    del caught  # the last batch, in shared memory, has a descriptor for each tensor
    gc.collect()
    deadline = time.monotonic() + 5
    while open_files() > files and time.monotonic() < deadline:
        time.sleep(0.02)  # a queue's own thread closes its pipe
    assert open_files() <= files


def test_persistent_workers_end_with_their_loader():
    def loader():
        return DataLoader(Augmented(), 8, num_workers=1, persistent_workers=True)

    model, workers = Script().model(), set(multiprocessing.active_children())
    model.fit(X, Y, verbose=0)
    gc.disable()
    try:
        model.fit(loader(), validation_data=loader(), class_weight={0: 2.0}, verbose=0)
        assert set(multiprocessing.active_children()) <= workers
    finally:
        gc.enable()
