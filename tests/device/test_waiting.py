"""No step waits for the device, and what is fetched late is what it was at its step."""

import copy
import json
import pickle

import pytest

from tests.device import simulated
from tests.device.jobs import FLOAT16, JOBS, plain_loop
from tests.device.support import IS_LIKE_CUDA, batches, compiled, fit, only_simulated, waits_per_step
from torchfit.callbacks import LambdaCallback

like_cuda = pytest.mark.skipif(not IS_LIKE_CUDA, reason="each upload to MPS waits")


@like_cuda
@pytest.mark.parametrize("job", JOBS)
def test_no_step_waits(job):
    waits, places = waits_per_step(JOBS[job])
    assert waits == 0, places


@only_simulated
@pytest.mark.parametrize("job", ["arrays", "batches on the device"])
def test_no_step_waits_once_its_batch_is_there(job):
    waits, places = waits_per_step(JOBS[job])
    assert waits == 0, places


@like_cuda
def test_float16_waits_as_often_as_torchs_own_loop():
    assert waits_per_step(FLOAT16)[0] == waits_per_step(lambda steps: plain_loop(steps, mixed=True))[0] == 1


@only_simulated
def test_a_default_step_launches_fewer_kernels_than_the_plain_loop():
    def launches(run):
        before = simulated.state.launches
        run(24)
        return simulated.state.launches - before

    assert launches(lambda steps: fit(compiled(metrics=["accuracy"]), batches(steps), None)) < launches(
        plain_loop
    )


@pytest.mark.parametrize(
    "read",
    [
        dict,
        copy.copy,
        lambda logs: logs,  # kept, and read after the last step
        lambda logs: {**logs},
        lambda logs: {} | logs,
        lambda logs: dict(**logs),
        lambda logs: dict(logs.items()),
        lambda logs: {key: logs.get(key) for key in logs},
        lambda logs: json.loads(json.dumps(logs)),
        lambda logs: pickle.loads(pickle.dumps(logs)),
    ],
)
def test_batch_logs_are_those_of_their_batch_however_they_are_read(read):
    def seen(device):
        found = []
        noting = LambdaCallback(on_train_batch_end=lambda _, logs: found.append(read(logs)))
        fit(compiled(device=device, metrics=["accuracy"]), batches(3), None, callbacks=[noting])
        return found

    assert seen(None) == [pytest.approx(logs, rel=1e-4) for logs in seen("cpu")]
