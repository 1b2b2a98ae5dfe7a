"""Two and three real processes beside one. A single launch of each runs all of scenarios.py."""

import numbers
import signal
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DistributedSampler

import torchfit
from tests.distributed import scenarios
from tests.distributed.launching import launch, results

several = pytest.mark.parametrize("count", [2, 3])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {count: tmp_path_factory.mktemp(f"processes{count}") for count in (1, 2, 3)}


@pytest.fixture(scope="module")
def outcome(folders):
    found = {count: results(launch(count, path, "scenarios.py"), path) for count, path in folders.items()}

    def of(name, count):
        by_rank = [one[name] for one in found[count]]
        failures = [str(one) for one in by_rank if isinstance(one, Exception)]
        assert not failures, "\n".join(failures)
        return by_rank

    return of


def assert_alike(actual, expected, tolerance=0.0):
    if isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif isinstance(expected, (numbers.Real, np.ndarray, torch.Tensor)):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        assert actual == expected


@several
@pytest.mark.parametrize("name", scenarios.ALIKE)
def test_all_processes_get_the_result_of_one(outcome, name, count):
    first, *others = outcome(name, count)
    assert_alike(first, outcome(name, 1)[0], 1e-5)
    assert_alike(others, [first] * (count - 1))


@several
def test_no_padding_is_counted(outcome, count):
    assert outcome("three_rows_of_which_the_first_is_wrong", count) == [[2 / 3, 2 / 3]] * count


@several
def test_a_sampler_picks_the_rows(outcome, count):
    assert outcome("picked_rows", count) == [[2.5, 4.0]] * count


@several
def test_each_process_loads_its_own_rows_alone(outcome, count):
    read = outcome("rows_read", count)
    assert [len(one) for one in read] == [48 // count] * count
    assert sorted(row for one in read for row in one) == sorted([*range(24)] * 2)


@several
def test_a_distributed_sampler_is_kept_for_training(outcome, count):
    torchfit.set_random_seed(0)
    (x, y), module = scenarios.rows(24), scenarios.mlp()
    optimizer = torch.optim.SGD(module.parameters(), 0.2)
    for batch in torch.tensor(list(DistributedSampler(x, 1, 0))).split(12):
        optimizer.zero_grad()
        F.cross_entropy(module(x[batch]), y[batch]).backward()
        optimizer.step()
    for rank, (run, read) in enumerate(outcome("own_distributed_sampler", count)):
        assert read == list(DistributedSampler(x, count, rank))
        assert_alike(run["weights"], list(module.state_dict().values()), 1e-5)


@several
def test_batch_norm_survives_short_batches_and_dropout_masks_differ(outcome, count):
    weights, masks = zip(*outcome("batch_norm_and_dropout", count), strict=True)
    assert_alike(weights, [weights[0]] * count)
    assert len(set(map(str, masks))) == count


@several
def test_the_first_process_alone_prints_and_writes(outcome, count):
    (text, event_files), *others = outcome("printed", count)
    assert (text.count("Epoch"), text.count("loss:"), event_files) == (4, 3, 1)
    assert others == [("", 1)] * (count - 1)


@several
def test_data_that_differs_is_refused(outcome, count):
    for errors in outcome("different_data", count):
        assert len(errors) == 6
        assert all("ValueError: The data of process 1 differs" in error for error in errors), errors


@several
def test_an_error_on_one_process_is_raised_on_all(outcome, count):
    *others, last = outcome("failures", count)
    assert last == ["KeyError: 'broken'"] * 5
    assert others == [[f"RuntimeError: Process {count - 1} failed with KeyError: 'broken'"] * 5] * (count - 1)


@several
def test_different_calls_are_an_error(outcome, count):
    assert all("out of step" in error for error in outcome("different_calls", count))


@several
def test_a_resumed_run_ends_on_the_same_bits(outcome, count):
    for pairs in outcome("resuming", count):
        assert len(pairs) == 6
        for unbroken, resumed, stop_at in pairs:
            assert_alike(resumed, unbroken | {"steps": unbroken["steps"] - (stop_at - 1)})


@several
def test_a_signal_to_one_process_backs_up_and_stops_all(outcome, count):
    for code, resumed, unbroken in outcome("terminated", count):
        assert code == 128 + signal.SIGTERM
        assert_alike(resumed, unbroken | {"steps": unbroken["steps"] - 3})


def test_a_backup_of_another_number_of_processes_is_refused(outcome, folders, monkeypatch):
    outcome("resuming", 2)
    monkeypatch.chdir(folders[2])
    with pytest.raises(ValueError, match="number of processes was 2, and is now 1"):
        scenarios.resumable("loader9")
