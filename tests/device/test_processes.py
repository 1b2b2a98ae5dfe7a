import os
from pathlib import Path

import pytest

from tests.device import simulated
from tests.device.support import DEVICE, compiled, fit
from tests.distributed.launching import launch, results


def test_two_processes_may_share_one_gpu(tmp_path):
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    arguments = Path(__file__).with_name("sharing.py"), *filter(None, [simulated.state.like])
    found = results(launch(2, tmp_path, *arguments, CUDA_VISIBLE_DEVICES=first_gpu), tmp_path)
    expected = fit(compiled(device="cpu", metrics=["accuracy", "auc"]), epochs=2)
    assert found == [(DEVICE.type, pytest.approx(expected, rel=1e-4))] * 2
