"""Three processes lose one to a kill, and torchrun resumes them on two nodes that share no folder."""

import re

import pytest
import torch

from tests.distributed.launching import HERE, finish, free_port, launch, start


@pytest.fixture(scope="module")
def first_node(tmp_path_factory):
    return tmp_path_factory.mktemp("first_node")


@pytest.fixture(scope="module")
def killed(first_node):
    processes = launch(3, first_node, "job.py", "wait")
    next((line for line in processes[2].stdout if line == "waiting\n"), None)
    processes[2].kill()
    return finish(processes)


def test_the_others_end_with_an_error_when_a_process_is_killed(killed):
    for code, _, errors in killed[:2]:
        assert code == 1
        assert "The connection to another process is lost" in errors


def test_two_torchrun_nodes_resume_to_the_same_bits(killed, first_node, tmp_path):
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    nodes = [
        start([*f"{torchrun} --node-rank {rank} --nproc-per-node {count}".split(), HERE / "job.py"], folder)
        for rank, (folder, count) in enumerate([(first_node, 1), (tmp_path, 2)])
    ]
    (first_code, first, errors), (second_code, second, more_errors) = finish(nodes)
    assert (first_code, second_code) == (0, 0), errors + more_errors
    first, second = (re.sub(r"\[Gloo\].*?\d+\n", "", text) for text in (first, second))  # torch 2.9 prints it
    scores = killed[0][1].partition("unbroken")[2].splitlines()[0]
    assert [line[:9] for line in first.splitlines()[:-1]] == ["Epoch 2/3", "Epoch 3/3"]
    assert [first.splitlines()[-1], *second.splitlines()] == [f"resumed{scores}"] * 3
    weights = [torch.load(first_node / f"{name}.pt") for name in ("resumed", "unbroken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (first_node / "resumed.csv").read_text() == (first_node / "unbroken.csv").read_text()
    assert list(tmp_path.iterdir()) == []


def test_a_failed_process_ends_though_the_others_wait_in_their_own_collective(tmp_path):
    (first_code, _, _), (code, _, errors) = finish(launch(2, tmp_path, "deadlock.py"))
    assert (first_code, code) == (1, 1)
    assert errors.splitlines()[-1].endswith("KeyError: 'broken'")
