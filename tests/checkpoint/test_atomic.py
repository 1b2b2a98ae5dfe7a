import errno
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torchfit._checkpoint import atomic_write, check_writable, remove_written, save_weights


def posix(reason):
    return pytest.mark.skipif(os.name != "posix", reason=reason)


def write(path, content):
    with atomic_write(path) as file:
        file.write(content)


def test_an_error_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    def fail():
        with atomic_write(tmp_path / "file") as file:
            file.write(b"new")
            raise KeyboardInterrupt

    write(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt):
        fail()
    assert os.listdir(tmp_path) == ["file"]
    assert (tmp_path / "file").read_bytes() == b"old"


def test_the_file_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        found = os.fstat(descriptor)
        synced.append(("folder" if stat.S_ISDIR(found.st_mode) else found.st_size, (tmp_path / "a").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    write(tmp_path / "a", b"abc")
    assert synced == [(3, False)] + [("folder", True)] * (os.name == "posix")  # Windows opens no folder


@posix("Windows has no fork; test_sharing.py kills a writer there")
def test_kills_while_writing_keep_the_old_file_and_do_not_pile_up(tmp_path):
    write(tmp_path / "file", b"old")
    for _ in range(3):
        if not (child := os.fork()):
            with atomic_write(tmp_path / "file") as file:
                file.write(b"half of a long file")
                file.flush()
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)
    assert (tmp_path / "file").read_bytes() == b"old"
    assert sorted(path.suffix for path in tmp_path.iterdir()) == ["", ".torchfit-lock", ".torchfit-partial"]
    remove_written(tmp_path / "file")
    assert os.listdir(tmp_path) == []


@posix("Windows has no limit on a file's size")
@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
def test_a_full_disk_is_named_and_keeps_the_old_file(tmp_path, name):
    import resource

    write(tmp_path / name, b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            save_weights(torch.nn.Linear(200, 200), tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == [name]
    assert (tmp_path / name).read_bytes() == b"old"


def test_writers_of_one_path_never_mix(tmp_path):
    def writer(letter):
        for _ in range(10):
            with atomic_write(tmp_path / "file") as file:
                # The lock keeps the other writers out, whose rename would fail this read on Windows.
                seen.add((tmp_path / "file").read_bytes())
                for _ in range(3):
                    file.write(letter)
                    file.flush()

    seen = set()
    write(tmp_path / "file", b"aaa")
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(writer, (b"a", b"b", b"c")))
    assert seen | {(tmp_path / "file").read_bytes()} == {b"aaa", b"bbb", b"ccc"}
    assert os.listdir(tmp_path) == ["file"]


@posix("Windows has no file modes")
def test_permissions_are_those_of_a_plain_write(tmp_path):
    (tmp_path / "plain").write_bytes(b"")
    write(tmp_path / "ours", b"")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (tmp_path / "ours").chmod(0o600)
    write(tmp_path / "ours", b"")
    assert stat.S_IMODE((tmp_path / "ours").stat().st_mode) == 0o600


@posix("Windows lets only privileged users make links")
def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere" / "real")
    write(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "elsewhere" / "real").read_bytes() == b"new"


def test_a_bare_name_is_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


def test_the_longest_name_can_be_written(tmp_path):
    write(tmp_path / ("é" * 120), b"new")
    assert (tmp_path / ("é" * 120)).read_bytes() == b"new"


def test_check_writable_creates_the_folders_alone(tmp_path):
    check_writable(tmp_path / "a" / "b" / "file")
    assert os.listdir(tmp_path / "a" / "b") == []


def test_check_writable_refuses_what_a_write_would(tmp_path):
    (tmp_path / "file").write_bytes(b"")
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        check_writable(tmp_path)
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        check_writable(f"{tmp_path}/new/")
    with pytest.raises((NotADirectoryError, FileExistsError)):
        check_writable(tmp_path / "file" / "inside")
    with pytest.raises(OSError, match="not a regular file"):
        check_writable(os.devnull)


@pytest.mark.skipif(os.name != "nt", reason="other systems allow these names")
@pytest.mark.parametrize("name", ["12:30.pt", "best?.pt", "a|b/best.pt"])
def test_a_name_that_windows_forbids_is_refused(tmp_path, name):
    with pytest.raises(OSError, match="Windows allows no"):
        write(tmp_path / name, b"new")
    assert os.listdir(tmp_path) == []
