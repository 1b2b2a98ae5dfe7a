import argparse
import copy
import os
import pickle
import zipfile
from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn

from tests.checkpoint.support import SAFETENSORS, needs_safetensors
from torchfit import Model
from torchfit._checkpoint.safetensors import read_safetensors, read_safetensors_metadata, write_safetensors

both_formats = pytest.mark.parametrize("name", ["weights.pt", SAFETENSORS])


def network(outputs=2):
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, outputs))
    module(torch.randn(5, 3))
    return module


def tied():
    module = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    module[1].weight = module[0].weight
    return module


def cpu(module):
    return Model(module, device="cpu")


def assert_same(module, state):
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def assert_refused(module, path, match, error=ValueError):
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(error, match=match):
        cpu(module).load_weights(path)
    assert_same(module, before)


@both_formats
def test_the_bare_module_and_the_model_read_what_was_saved(tmp_path, name):
    saved, bare, wrapped = network(), network(), network()
    cpu(saved).save_weights(tmp_path / name)
    load = torch.load if name.endswith(".pt") else import_module("safetensors.torch").load_file
    bare.load_state_dict(load(tmp_path / name))
    cpu(wrapped).load_weights(tmp_path / name)
    assert_same(bare, saved.state_dict())
    assert_same(wrapped, saved.state_dict())


@needs_safetensors
def test_safetensors_of_any_dtype_and_layout(tmp_path):
    import safetensors.torch

    module = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    for index, dtype in enumerate([torch.bool, torch.bfloat16, torch.uint8, torch.int64, torch.float64]):
        module.register_buffer(f"strided{index}", torch.arange(6).to(dtype)[1::2])
        module.register_buffer(f"single{index}", torch.arange(6).to(dtype)[1::6])
        module.register_buffer(f"empty{index}", torch.empty(0, 2, dtype=dtype))
    cpu(module).save_weights(tmp_path / "a.safetensors")
    assert_same(module, safetensors.torch.load_file(tmp_path / "a.safetensors"))


@both_formats
def test_tied_weights_stay_tied(tmp_path, name):
    saved, loaded, untied = tied(), tied(), nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    cpu(saved).save_weights(tmp_path / name)
    for module in (loaded, untied):
        cpu(module).load_weights(tmp_path / name)
        assert_same(module, saved.state_dict())
    assert loaded[0].weight is loaded[1].weight


@needs_safetensors
def test_tied_weights_pass_to_and_from_the_safetensors_library(tmp_path):
    import safetensors.torch

    saved, theirs, ours = tied(), tied(), tied()
    cpu(saved).save_weights(tmp_path / "a.safetensors")
    safetensors.torch.load_model(theirs, tmp_path / "a.safetensors")
    one_copy = {key: value for key, value in saved.state_dict().items() if key != "0.weight"}
    safetensors.torch.save_file(one_copy, tmp_path / "any name")
    cpu(ours).load_weights(tmp_path / "any name")
    assert_same(theirs, saved.state_dict())
    assert_same(ours, saved.state_dict())


def test_two_values_for_one_tied_weight_are_refused(tmp_path):
    torch.save(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)).state_dict(), tmp_path / "a")
    assert_refused(tied(), tmp_path / "a", "0.weight is tied in the module")


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model.net."])
def test_a_wrappers_prefix_is_dropped(tmp_path, prefix):
    saved, loaded = network(), network()
    torch.save(saved.state_dict(prefix=prefix), tmp_path / "a")
    cpu(loaded).load_weights(tmp_path / "a")
    assert_same(loaded, saved.state_dict())


def test_a_compiled_part_on_either_side(tmp_path):
    plain, compiled, again = network(), network(), network()
    compiled[2] = nn.ModuleDict({"_orig_mod": compiled[2]})
    cpu(plain).save_weights(tmp_path / "a")
    cpu(compiled).load_weights(tmp_path / "a")
    cpu(compiled).save_weights(tmp_path / "b")
    cpu(again).load_weights(tmp_path / "b")
    assert_same(again, plain.state_dict())


def test_two_prefixes_that_both_fit_are_refused(tmp_path):
    torch.save(nn.ModuleDict({"teacher": network(), "student": network()}).state_dict(), tmp_path / "a")
    assert_refused(network(), tmp_path / "a", "teacher.0.weight")


def test_a_lightning_checkpoint_with_objects_among_its_hyperparameters(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()

    extra = lightning.fabric.utilities.AttributeDict(a=1)
    saved = Lit(argparse.Namespace(folder=tmp_path, rate=np.float32(0.1), extra=extra))
    trainer = lightning.Trainer(logger=False, accelerator="cpu", default_root_dir=tmp_path)
    trainer.strategy.connect(saved)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    allowed, loaded = set(torch.serialization.get_safe_globals()), network()
    cpu(loaded).load_weights(tmp_path / "a.ckpt")
    assert_same(loaded, saved.net.state_dict())
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_file_from_a_gpu(tmp_path, monkeypatch):
    saved, loaded = network(), network()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    torch.save(saved.state_dict(), tmp_path / "a")
    cpu(loaded).load_weights(tmp_path / "a")
    assert_same(loaded, saved.state_dict())


def test_an_old_file_without_zip_or_batch_counter(tmp_path):
    saved, loaded = network(), network()
    state = {key: value for key, value in saved.state_dict().items() if "num_batches" not in key}
    torch.save(state, tmp_path / "a", _use_new_zipfile_serialization=False)
    cpu(loaded).load_weights(tmp_path / "a")
    assert_same(loaded, saved.state_dict())


def test_a_file_saved_without_checksums(tmp_path):
    saved, loaded = network(), network()
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(saved.state_dict(), tmp_path / "a")
    finally:
        torch.serialization.set_crc32_options(True)
    cpu(loaded).load_weights(tmp_path / "a")
    assert_same(loaded, saved.state_dict())


def test_a_lazy_module_is_filled_or_left_lazy(tmp_path):
    saved, lazy = nn.Linear(3, 2), nn.LazyLinear(2)
    with pytest.raises(ValueError, match="Run the module once"):
        cpu(lazy).save_weights(tmp_path / "a")
    torch.save({"weight": saved.weight}, tmp_path / "a")
    with pytest.raises(ValueError, match="bias is not in the file"):
        cpu(lazy).load_weights(tmp_path / "a")
    assert lazy.has_uninitialized_params()
    torch.save(saved.state_dict(), tmp_path / "a")
    cpu(lazy).load_weights(tmp_path / "a")
    assert_same(lazy, saved.state_dict())


def test_a_mismatch_lists_keys_and_shapes(tmp_path):
    state = network(outputs=7).state_dict()
    state["extra"] = state.pop("0.bias")
    torch.save(state, tmp_path / "a")
    lines = [
        r"2.weight has shape \[7, 4\] in the file but \[2, 4\] in the module",
        r"0.bias \[4\] is not in the file",
        r"extra \[4\] is not in the module",
    ]
    assert_refused(network(), tmp_path / "a", "(?s)" + ".*".join(lines))


def test_a_missing_key_changes_nothing(tmp_path):
    torch.save(network()[:2].state_dict(), tmp_path / "a")
    assert_refused(network(), tmp_path / "a", "2.weight")


def test_skip_mismatch_loads_the_rest_and_says_what_it_left(tmp_path):
    saved, loaded = network(outputs=7), network()
    expected = saved[:2].state_dict() | copy.deepcopy(loaded[2].state_dict(prefix="2."))
    cpu(saved).save_weights(tmp_path / "a")
    with pytest.warns(UserWarning, match="2.weight has shape"):
        cpu(loaded).load_weights(tmp_path / "a", skip_mismatch=True)
    assert_same(loaded, expected)
    with pytest.raises(ValueError, match="none was loaded"):
        cpu(nn.Linear(9, 9)).load_weights(tmp_path / "a", skip_mismatch=True)


class WithVocabulary(nn.Linear):
    words = ("a",)

    def get_extra_state(self):
        return np.array(self.words)

    def set_extra_state(self, state):
        if len(state) > 2:
            raise OverflowError("too many words")
        self.words = tuple(state)


def test_extra_state_is_loaded_and_its_failure_undone(tmp_path):
    saved, loaded = WithVocabulary(2, 2), WithVocabulary(2, 2)
    saved.words = ("x", "y", "z")
    cpu(saved).save_weights(tmp_path / "a")
    weight = loaded.weight.clone()
    with pytest.raises(OverflowError):
        cpu(loaded).load_weights(tmp_path / "a")
    assert loaded.weight.equal(weight)
    saved.words = ("x", "y")
    cpu(saved).save_weights(tmp_path / "a")
    cpu(loaded).load_weights(tmp_path / "a")
    assert loaded.words == ("x", "y")
    with pytest.raises(ValueError, match="'_extra_state' as safetensors"):
        cpu(saved).save_weights(tmp_path / "a.safetensors")


@both_formats
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_an_empty_or_truncated_file(tmp_path, name, kept):
    cpu(network()).save_weights(tmp_path / name)
    os.truncate(tmp_path / name, int(kept * os.path.getsize(tmp_path / name)))
    assert_refused(
        network(), tmp_path / name, "Cannot load.*" + ("(truncated|not a file)" if kept else "empty")
    )


def test_no_damaged_byte_gives_wrong_weights(tmp_path):
    saved = nn.Linear(4, 4, bias=False)
    cpu(saved).save_weights(tmp_path / "a")
    whole, refused = (tmp_path / "a").read_bytes(), 0
    for index in range(len(whole)):
        (tmp_path / "b").write_bytes(whole[:index] + bytes([whole[index] ^ 0x10]) + whole[index + 1 :])
        loaded = nn.Linear(4, 4, bias=False)
        before = loaded.weight.clone()
        try:
            cpu(loaded).load_weights(tmp_path / "b")
        except ValueError:
            refused += 1
            assert loaded.weight.equal(before), index
        else:
            assert loaded.weight.equal(saved.weight), index
    assert refused > saved.weight.nbytes


def test_foreign_files_a_folder_and_no_file(tmp_path):
    (tmp_path / "text").write_text("epoch,loss\n0,0.5\n")
    np.savez(tmp_path / "arrays.npz", a=np.zeros(2))
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    torch.save([torch.zeros(2)], tmp_path / "list")
    torch.save(network(), tmp_path / "whole module")
    for name in os.listdir(tmp_path):
        assert_refused(network(), tmp_path / name, f"Cannot load .*{name}")
    assert_refused(network(), tmp_path, "it is a folder", IsADirectoryError)
    assert_refused(network(), tmp_path / "absent", "absent", FileNotFoundError)


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("layout", ["pickle", "torch", "lightning"])
def test_a_pickle_that_would_run_code(tmp_path, layout):
    state = network().state_dict() | {"0.bias": Touches(tmp_path / "touched")}
    if layout == "lightning":
        state = {"pytorch-lightning_version": "2.0.0", "state_dict": state}
    with open(tmp_path / "a", "wb") as file:
        pickle.dump(state, file, protocol=2) if layout == "pickle" else torch.save(state, file)
    assert_refused(network(), tmp_path / "a", "would run code")
    assert not (tmp_path / "touched").exists()


@needs_safetensors
def test_no_damaged_byte_of_a_safetensors_file_loads_as_other_weights(tmp_path):
    saved, path = tied(), tmp_path / "weights.safetensors"
    cpu(saved).save_weights(path)
    content, refused = path.read_bytes(), 0
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        module = tied()
        try:
            cpu(module).load_weights(path)
        except ValueError:
            refused += 1
        else:
            assert_same(module, saved.state_dict())
    assert refused > 0.8 * len(content)


@needs_safetensors
def test_the_checksum_holds_when_the_library_writes_the_file_again(tmp_path):
    import safetensors.torch

    saved, module, path = network(), network(), tmp_path / "weights.safetensors"
    cpu(saved).save_weights(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() | {"author": "someone"}
    safetensors.torch.save_file(saved.state_dict(), path, metadata)
    cpu(module).load_weights(path)
    assert_same(module, saved.state_dict())
    safetensors.torch.save_file(network().state_dict(), path, metadata)
    assert_refused(module, path, "checksum")


@needs_safetensors
def test_extra_metadata_comes_back_and_names_no_weight(tmp_path):
    state, metadata = {"pt": torch.ones(2)}, {"reading": "pt", "format": "é"}
    write_safetensors(tmp_path / "file", state, metadata)
    assert read_safetensors_metadata(tmp_path / "file") == metadata
    torch.testing.assert_close(read_safetensors(tmp_path / "file"), state)


@needs_safetensors
def test_what_was_read_does_not_map_its_file(tmp_path):
    write_safetensors(tmp_path / "file", {"weight": torch.ones(4)})
    state = read_safetensors(tmp_path / "file")
    with open(tmp_path / "file", "r+b") as file:
        file.seek(-16, os.SEEK_END)
        file.write(bytes(16))
    assert state["weight"].tolist() == [1, 1, 1, 1]
