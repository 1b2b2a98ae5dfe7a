import torch
from torch import nn

from tests.model.kit import compiled, snapshot, table
from torchfit._fast.program import Refusal
from torchfit._fast.watch import Watch

SPARSE = "sparse_categorical_crossentropy"
ROWS = 406  # 101 batches of 4, and a short one


def impurity(function, *inputs):
    """Why a trial call of a module or a function is refused, or None."""
    watch = Watch(function) if isinstance(function, nn.Module) else Watch(nn.Identity(), function)
    try:
        with watch.trial():
            function(*inputs or [torch.ones(3, 4)])
    except Refusal as refusal:
        return str(refusal)
    return None


def train_both(build, settings=None, arguments=None, prepare=lambda model: []):
    """The plan's verdict, after checking the default run against the reference run."""
    runs = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        options = {"optimizer": "sgd", "loss": SPARSE, "metrics": ["accuracy"], **(settings or {})}
        model = compiled(build(), run_eagerly=eagerly, **options)
        data = dict(zip("xy", table(ROWS), strict=True), batch_size=4, epochs=2, verbose=0)
        history = model.fit(**data | (arguments or {}), callbacks=prepare(model)).history
        runs.append((snapshot(model.module), history, torch.rand(1, device=model.device)))
    tolerance = 1e-4 if model.device.type == "cpu" else 5e-3  # cuDNN multiplies with 10 bits
    torch.testing.assert_close(*runs, rtol=tolerance, atol=tolerance)
    return model.plan.calls["fit"]["captured step"]
