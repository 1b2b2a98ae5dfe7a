"""Train and eval modes are set for a call, and put back after it."""

import pytest
import torch
from torch import nn

from tests.model.kit import compiled, mlp, same_bits, snapshot, table


@pytest.mark.parametrize("set_to_eval", [False, True])
def test_a_frozen_backbone_keeps_its_statistics(set_to_eval):
    backbone = mlp(norm=True).requires_grad_(False).train(not set_to_eval)
    before = snapshot(backbone)
    model = compiled(nn.Sequential(backbone, nn.Linear(3, 3)), "sparse_categorical_crossentropy")
    model.fit(*table(), epochs=2, validation_data=table(), verbose=0)
    assert same_bits(before, snapshot(backbone))
    assert backbone.training != set_to_eval


@pytest.mark.parametrize("nested", [False, True])
def test_a_module_that_arrives_in_eval_mode_trains_with_dropout(nested):
    arrived, modes = mlp(dropout=0.5).eval(), set()
    arrived[2].register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    module = nn.Sequential(arrived, nn.Linear(3, 3)) if nested else arrived
    compiled(module, "sparse_categorical_crossentropy").fit(*table(), epochs=2, verbose=0)
    assert modes == {True}
    assert not any(part.training for part in arrived.modules())


def test_a_frozen_block_in_eval_mode_stays_so():
    block, modes = mlp(dropout=0.5).requires_grad_(False).eval(), set()
    block[2].register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    model = compiled(nn.Sequential(block, nn.Linear(3, 3)), "sparse_categorical_crossentropy")
    model.fit(*table(), epochs=2, verbose=0)
    assert modes == {False}


def test_a_single_layer_that_the_user_set_to_eval_stays_so():
    module = mlp(norm=True)
    module[1].eval()
    compiled(module, "sparse_categorical_crossentropy").fit(*table(), verbose=0)
    assert module[1].num_batches_tracked == 0


def test_modes_come_back_after_an_error():
    module = mlp(dropout=0.5)
    module[2].eval()
    before = [part.training for part in module.modules()]
    model = compiled(module, "sparse_categorical_crossentropy")
    for call in (model.fit, model.evaluate, model.predict):
        with pytest.raises(RuntimeError):
            call([(torch.zeros(2, 9), torch.zeros(2))], verbose=0)
        assert [part.training for part in module.modules()] == before
