"""The quicker formulas give what torch's own layers give."""

import itertools

import pytest
import torch
from torch import nn

from tests.fast.support import train_both
from torchfit._fast.layers import FOR_PLAIN_CALLS, FOR_RECORDINGS, quicker_layers


@pytest.mark.parametrize("switches", list(itertools.product((False, True), repeat=3)))
@pytest.mark.parametrize(("layers", "steps", "rows"), [(1, 1, 1), (1, 7, 3), (3, 4, 1), (2, 5, 6)])
def test_a_gru_has_torchs_outputs_gradients_and_dropout(switches, layers, steps, rows):
    bias, batch_first, bidirectional = switches
    torch.manual_seed(0)
    layer = nn.GRU(2, 5, layers, bias, batch_first, 0.3 * (layers > 1), bidirectional)
    x = torch.randn((rows, steps, 2) if batch_first else (steps, rows, 2), requires_grad=True)
    state = torch.randn(layers * (1 + bidirectional), rows, 5, requires_grad=True)

    def run(formulas):
        torch.manual_seed(1)
        with quicker_layers(layer, formulas):
            outputs = layer(x, state)
        loss = sum((one * torch.randn(one.shape)).sum() for one in outputs)
        layouts = [one.is_contiguous() for one in outputs]
        return outputs, layouts, torch.autograd.grad(loss, [x, state, *layer.parameters()])

    taken = []
    watched = {torch.gru: lambda *given: taken.append(FOR_RECORDINGS[torch.gru](*given)) or taken[-1]}
    torch.testing.assert_close(run(watched), run({}), rtol=1e-4, atol=1e-5)
    assert taken[0] is not None


@pytest.mark.usefixtures("unproven_paths")
def test_a_recorded_gru_trains_as_torchs():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.out = nn.GRU(1, 4, 2, batch_first=True, bidirectional=True), nn.Linear(8, 3)

        def forward(self, x):
            sequence, last = self.gru(x[..., None])
            return self.out(sequence.mean(1)) + last[-1, :, :3]

    assert train_both(Reader, {"optimizer": "adam", "gradient_accumulation_steps": 2}) == (True, "")


@pytest.mark.parametrize("shape", [(64, 256), (4, 16, 256), (256,)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_large_linear_layer_has_the_result_of_float64(shape, bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 300, bias), torch.randn(shape)
    with torch.no_grad(), quicker_layers(layer, FOR_PLAIN_CALLS):
        found = layer(x)
    torch.testing.assert_close(found, layer.double()(x.double()).float())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_in_eval_mode_still_zeroes_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad(), quicker_layers(encoder, FOR_PLAIN_CALLS):
        assert not encoder(x, src_key_padding_mask=padding)[1, 2:].any()
