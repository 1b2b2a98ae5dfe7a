import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.resume.scenarios import BATCHES, Crash, Cut, Script, X, Y, after_step
from torchfit.callbacks import BackupAndRestore

both_signals = pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)


@pytest.fixture(autouse=True)
def usual_handlers():
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield usual
    for number, handler in before.items():
        signal.signal(number, handler)


def send(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


@both_signals
@pytest.mark.parametrize("save_freq", ["epoch", False])
def test_a_signal_backs_up_the_step_and_stops(tmp_path, usual_handlers, number, stop, save_freq):
    script, resumed = Script(save_freq=save_freq), after_step()
    with pytest.raises(stop) as stopped:
        script.run(tmp_path, after_step(7, send(number)))
    assert stopped.value.args == (() if number == signal.SIGINT else (143,))
    assert {number: signal.getsignal(number) for number in usual_handlers} == usual_handlers
    assert script.run(tmp_path, resumed) == script.unbroken(tmp_path)
    assert len(resumed.seen) == 3 * BATCHES - 7


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot signal a single process")
@both_signals
def test_a_signal_that_reaches_the_workers_too(tmp_path, number, stop):
    def signal_the_group():
        signal.raise_signal(number)
        for worker in set(multiprocessing.active_children()) - others:
            os.kill(worker.pid, number)
        time.sleep(0.2)

    others = set(multiprocessing.active_children())
    script, resumed = Script("workers", save_freq="epoch"), after_step()
    with pytest.raises(stop):
        script.run(tmp_path, after_step(2, signal_the_group))
    assert script.run(tmp_path, resumed) == script.unbroken(tmp_path)
    assert len(resumed.seen) == 3 * BATCHES - 2


@pytest.mark.parametrize("hook", ["test", "epoch begin", "epoch end", "train end"])
def test_a_signal_outside_a_step_is_not_lost(tmp_path, hook):
    script = Script(validate=True, watchers=True, save_freq="epoch")
    with pytest.raises(KeyboardInterrupt):
        script.run(tmp_path, Cut(1, [hook], send(signal.SIGINT)))
    assert script.run(tmp_path, seed=1) == script.unbroken(tmp_path)


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    script, resumed = Script(save_freq="epoch"), after_step()
    with pytest.raises(KeyboardInterrupt):
        script.run(tmp_path, after_step(7, send(signal.SIGINT, signal.SIGINT)))
    script.run(tmp_path, resumed)
    assert len(resumed.seen) == 2 * BATCHES


def test_the_users_own_handler_runs_after_the_backup(tmp_path):
    def handler(number, frame):
        backed_up.append((tmp_path / "backup" / "torchfit-backup.pt").exists())

    backed_up = []
    signal.signal(signal.SIGTERM, handler)
    script = Script(save_freq=False)
    assert script.run(tmp_path, after_step(2, send(signal.SIGTERM))) == script.unbroken(tmp_path)
    assert backed_up == [True]
    assert signal.getsignal(signal.SIGTERM) is handler


def test_an_ignored_signal_stays_ignored(tmp_path):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert Script().run(tmp_path, after_step(2, send(signal.SIGINT)))["epochs"] == [0, 1, 2]


@pytest.mark.skipif(os.name != "posix", reason="Windows has no fork")
def test_a_child_forked_during_fit_can_be_terminated(tmp_path):
    def fork():
        if not (child := os.fork()):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                os._exit(0)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    codes = []
    Script().run(tmp_path, after_step(2, fork))
    assert codes == [-signal.SIGTERM]


@pytest.mark.parametrize("backed_up", [False, True])
def test_ctrl_c_keeps_the_history_and_the_modes(tmp_path, backed_up):
    model = Script().model()
    model.module.eval()
    watchers = [after_step(7, send(signal.SIGINT))] + [BackupAndRestore(tmp_path)] * backed_up
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=watchers)
    assert model.history.epoch == [0]
    assert not any(layer.training for layer in model.module.modules())


def test_off_the_main_thread(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(Crash):
            thread.submit(Script().run, tmp_path, after_step(7)).result()
        assert thread.submit(Script().run, tmp_path).result() == Script().unbroken(tmp_path)
