"""A terminal's Ctrl-C reaches the DataLoader's workers too."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from tests.resume import ctrl_c
from tests.resume.scenarios import BATCHES, Augmented, Cut, Script, after_step

# Either way the signal stays among the processes that the test has started.
ON_ITS_OWN = (
    {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {"start_new_session": True}
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return ctrl_c.SCRIPT.unbroken(folder, x=ctrl_c.loader(folder))


@pytest.mark.parametrize(("moment", "steps"), [("batch", (2, 3)), ("start", (1,))])
def test_ctrl_c_for_the_whole_group_is_backed_up(tmp_path, unbroken, moment, steps):
    command = [sys.executable, "-m", ctrl_c.__name__, tmp_path, moment]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, timeout=200, check=False, **ON_ITS_OWN
    )
    assert done.returncode == ctrl_c.STOPPED, done.stderr.decode(errors="replace")
    assert os.listdir(tmp_path / "backup") == ["torchfit-backup.pt"]
    assert len(list(tmp_path.glob("worker *"))) == 2  # none was replaced
    resumed = after_step()
    assert ctrl_c.SCRIPT.run(tmp_path, resumed, seed=1, x=ctrl_c.loader(tmp_path)) == unbroken
    assert BATCHES - len(resumed.seen) in steps


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_a_signal_ends_during_validation_are_replaced(tmp_path, persistent):
    def stop_everything():
        signal.raise_signal(signal.SIGTERM)
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()
            worker.join()

    def validation():
        return {"validation_data": DataLoader(Augmented(), 4, num_workers=1, persistent_workers=persistent)}

    others = set(multiprocessing.active_children())
    script, resumed = Script(epochs=1, save_freq=False), after_step()
    with pytest.raises(SystemExit):
        script.run(tmp_path, Cut(2, ["test"], stop_everything), **validation())
    assert script.run(tmp_path, resumed, **validation()) == script.unbroken(tmp_path, **validation())
    assert not resumed.seen
