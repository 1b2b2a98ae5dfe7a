import pytest

from tests.callbacks.trackers import assert_logged, plain_loop
from tests.distributed.launching import launch, results


@pytest.mark.slow
def test_the_first_process_logs_the_whole_batch_and_all_are_pruned(tmp_path):
    """Three processes have parts of unequal size, and one has no row of the last batch."""
    pytest.importorskip("mlflow")
    first, *others = results(launch(3, tmp_path, "tracked.py", MLFLOW_ALLOW_FILE_STORE="true"), tmp_path)
    assert others == [[([0, 1], [])] * 2] * 2
    for epochs, (resumed, pruned) in first:
        assert (epochs, resumed[0], pruned[0]) == ([0, 1], "FINISHED", "KILLED")
        assert_logged(resumed[1], plain_loop(2))
        assert_logged(pruned[1], plain_loop(2, epochs=2))
