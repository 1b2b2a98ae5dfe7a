"""Starts real processes that meet on the loopback interface."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
LIMIT_SECONDS = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(arguments, folder, **variables):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")]),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=environment | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def launch(count, folder, script, *arguments, **variables):
    """As torchrun does, but with no agent that would end the survivors of a failure."""
    meeting = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [
        start([HERE / script, *arguments], folder, RANK=rank, LOCAL_RANK=rank, **meeting, **variables)
        for rank in range(count)
    ]


def finish(processes):
    """Each one's exit code, output and errors. None is left running."""
    try:
        outputs = [process.communicate(timeout=LIMIT_SECONDS) for process in processes]
        return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]
    finally:
        for process in processes:
            process.terminate()  # which torchrun passes on to its workers
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()


def results(processes, folder):
    """What each process has left in its file."""
    for code, _, errors in finish(processes):
        assert code == 0, errors
    return [pickle.loads((folder / f"results-{rank}.pickle").read_bytes()) for rank in range(len(processes))]
