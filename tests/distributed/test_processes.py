"""Two and three real processes beside one, replicated and sharded. Each launch runs all of scenarios.py."""

import numbers
import os
import pickle
import shutil
import signal
from collections.abc import Mapping
from functools import cache

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch.nn import functional as F
from torch.utils.data import DistributedSampler

import torchfit
from tests.distributed import scenarios
from tests.distributed.launching import finish, launch


class Launch(int):
    """A number of processes, which may shard the module."""

    def __new__(cls, count, is_sharded=False):
        launch = super().__new__(cls, count)
        launch.is_sharded, launch.name = is_sharded, f"{count}{'-sharded' * is_sharded}"
        return launch


ONE, TWO, THREE, TWO_SHARDED, THREE_SHARDED = (
    Launch(1),
    Launch(2),
    Launch(3),
    Launch(2, True),
    Launch(3, True),
)
# Each launch resumes a backup that another has left.
FOLLOWS = {"2-sharded": ONE, "2": ONE, "3": TWO_SHARDED, "3-sharded": TWO_SHARDED}
SHARDED = [TWO_SHARDED, pytest.param(THREE_SHARDED, marks=pytest.mark.exhaustive)]
REPLICATED = [TWO, pytest.param(THREE, marks=pytest.mark.exhaustive)]
several = pytest.mark.parametrize("count", [*REPLICATED, *SHARDED], ids=lambda one: one.name)
sharded = pytest.mark.parametrize("count", SHARDED, ids=lambda one: one.name)
# What sharding cannot do, and the words that its error must have.
REFUSED = {
    "sparse_gradients": "SparseAdam",
    "lazy_layers_and_unfreezing": "lazy weight '1.weight'",
    "closures": "LBFGS",
    "optimizer_that_writes_by_a_mask": "Rprop",
    "loss_with_weights_of_its_own": "a loss with trainable parameters",
    "step_that_sets_gradients": "from `backward` alone",
    "penalties_in_overrides": "compile(penalty=...)",
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Launches on first use. The workers of pytest-xdist share each launch."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def of(count):
        path = base / f"processes-{count.name}"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                path.mkdir()
                if count.name in FOLLOWS:
                    shutil.copytree(of(FOLLOWS[count.name]) / "left", path / "handed")
                for code, _, errors in finish(
                    launch(count, path, "scenarios.py", SHARD="1" * count.is_sharded)
                ):
                    assert code == 0, errors
        return path

    return of


@pytest.fixture(scope="module")
def outcome(folder_of):
    read = cache(lambda path: pickle.loads(path.read_bytes()))

    def of(name, count, *, may_fail=False):
        by_rank = [read(folder_of(count) / f"results-{rank}.pickle")[name] for rank in range(count)]
        failures = [str(one) for one in by_rank if isinstance(one, Exception)]
        assert may_fail or not failures, "\n".join(failures)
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
    if count.is_sharded and name in REFUSED:
        assert all(REFUSED[name] in str(one).splitlines()[-1] for one in outcome(name, count, may_fail=True))
        return
    count = Launch(count) if name.endswith("by_the_user") else count
    first, *others = outcome(name, count)
    assert_alike(first, outcome(name, ONE)[0], 1e-5)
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
        assert len(pairs) == 8
        for unbroken, resumed, stop_at in pairs:
            assert_alike(resumed, unbroken | {"steps": unbroken["steps"] - (stop_at - 1)})


@several
def test_a_signal_to_one_process_backs_up_and_stops_all(outcome, count):
    for code, resumed, unbroken in outcome("terminated", count):
        assert code == 128 + signal.SIGTERM
        assert_alike(resumed, unbroken | {"steps": unbroken["steps"] - 3})


@several
def test_an_error_within_a_step_is_raised_on_all_and_the_next_fit_runs(outcome, count):
    (*others, last), runs = zip(*outcome("failures_within_a_step", count), strict=True)
    assert last == ["KeyError: 'broken'"] * 5
    assert others == [[f"RuntimeError: Process {count - 1} failed with KeyError: 'broken'"] * 5] * (count - 1)
    assert_alike(runs, [runs[0]] * count)


@several
def test_a_rate_that_differs_between_processes_is_an_error(outcome, count):
    for error in outcome("different_rates", count):
        assert "process 0 is at 'a step at the learning rate 0.1'" in error


@several
def test_streams_with_the_same_rows_in_other_orders_are_refused(outcome, count):
    assert all(
        "same rows in different orders" in error for error in outcome("same_stream_in_other_orders", count)
    )


@several
def test_an_ordinary_step_sends_no_pickle(outcome, count):
    for (few_steps, many_steps), plan in outcome("pickles_and_plan", count):
        assert few_steps == many_steps
        lines = {" ".join(line.split()) for line in plan.splitlines()}
        engine = "FSDP2 yes" if count.is_sharded else "DDP yes"
        assert {engine, "whole-batch norms yes", "whole-batch loss no"} <= lines


@sharded
def test_each_process_holds_its_share_and_the_file_is_plain(outcome, count):
    whole = outcome("held", ONE)[0][0]
    for held, saved, weights in outcome("held", count):
        assert held == pytest.approx(whole / count, rel=0.02)
        assert {type(one) for one in saved.values()} == {torch.Tensor}
        assert_alike(list(saved.values()), weights)


@several
def test_a_callback_on_the_first_process_may_use_the_model_unless_it_is_sharded(outcome, count):
    errors, calls = zip(*outcome("weights_on_the_first_process", count), strict=True)
    if count.is_sharded:
        assert all("needs all processes" in error for error in errors)
    else:
        assert (set(errors), calls[:2]) == ({None}, (2, 0))


@several
def test_a_block_that_one_process_skips_is_an_error_only_when_sharded(outcome, count):
    for error in outcome("skipped_block", count):
        assert "out of step" in error if count.is_sharded else error is None


@several
def test_a_backup_resumes_on_another_number_of_processes(outcome, count):
    _, (unbroken, steps) = outcome("resized", ONE)[0]
    for resumed, _ in outcome("resized", count):
        assert_alike(resumed, (unbroken, steps - 7), 1e-5)


@pytest.mark.parametrize("count", [TWO, TWO_SHARDED], ids=lambda one: one.name)
def test_one_process_resumes_what_several_have_left(outcome, folder_of, count, tmp_path):
    _, (unbroken, steps) = outcome("resized", ONE)[0]
    shutil.copytree(folder_of(count) / "left", tmp_path / "left")
    assert_alike(scenarios.elastic(tmp_path / "left"), (unbroken, steps - 7), 1e-5)
    assert list((tmp_path / "left").iterdir()) == []


def test_a_sharded_backup_gives_its_weights_and_refuses_damage_and_code(folder_of, tmp_path):
    backups = {
        one.name: shutil.copytree(folder_of(one) / "left", tmp_path / one.name) for one in (ONE, TWO_SHARDED)
    }
    [shards] = backups["2-sharded"].glob("torchfit-shards-*")

    def weights(name):
        model = torchfit.Model(scenarios.normalised())
        model.load_weights(backups[name] / "torchfit-backup.pt")
        return model.get_weights()

    assert_alike(weights("2-sharded"), weights("1"), 1e-5)
    first = weights("2-sharded")[0][:2].tobytes()
    content = (shards / "__0_0.distcp").read_bytes()
    (shards / "__0_0.distcp").write_bytes(content.replace(first, bytes(len(first))))
    with pytest.raises(ValueError, match="checksum of a shard"):
        weights("2-sharded")
    (shards / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(ValueError, match="would run code"):
        weights("2-sharded")


def test_own_streams_resume_only_on_as_many_processes(folder_of, monkeypatch):
    monkeypatch.chdir(folder_of(TWO))
    with pytest.raises(ValueError, match="Resume with 2 processes"):
        scenarios.resumable("own9")


@several
def test_a_metric_inside_the_module_counts_no_filler_row(outcome, count):
    assert outcome("rows_counted_by_the_module", count) == [25 + 9] * count


@sharded
def test_an_error_in_a_lone_batch_reaches_those_that_wait_for_shards(outcome, count):
    for errors in outcome("failures_in_lone_batches", count):
        assert all("KeyError: 'broken'" in error for error in errors)


@several
def test_a_sharded_network_is_not_trained_beside_a_whole_module(outcome, count):
    assert all("shard=True" in error for error in outcome("only_the_second_network_sharded", count))


@sharded
def test_a_shard_that_is_used_outside_forward_is_explained(outcome, count):
    assert all("outside the `forward` of its block" in one for one in outcome("layer_called_alone", count))


def test_counts_from_a_backup_that_names_no_task_are_joined_with_others(folder_of, outcome, tmp_path):
    path = shutil.copytree(folder_of(TWO) / "left", tmp_path / "left") / "torchfit-backup.pt"
    backup = torch.load(path)
    heads = backup["run"]["processes"][0]["tracker"]["heads"]
    heads |= {key: fields[:7] for key, fields in heads.items()}  # as 0.1.0 wrote them
    torch.save(backup, path)
    _, (unbroken, steps) = outcome("resized", ONE)[0]
    assert_alike(scenarios.elastic(path.parent), (unbroken, steps - 7), 1e-5)
