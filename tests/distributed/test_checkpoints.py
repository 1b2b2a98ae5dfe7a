import pytest

from tests.distributed.launching import finish, launch


@pytest.mark.slow
def test_keep_and_trainable_only_on_two_processes(tmp_path):
    for code, _, errors in finish(launch(2, tmp_path, "checkpoints.py")):
        assert code == 0, errors
