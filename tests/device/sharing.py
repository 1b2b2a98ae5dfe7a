"""One of two processes that train on the same GPU."""

import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.device import simulated
from torchfit._base.devices import ABILITIES

if sys.argv[1:]:
    simulated.install(sys.argv[1])
    # Gloo cannot carry its tensors, so it fails as NCCL would if they were handed to the default group.
    ABILITIES["sim"] = ABILITIES["sim"]._replace(collectives="gloo")
    torch.sim.get_device_properties = lambda device: SimpleNamespace(uuid="the only one")

from tests.device.support import compiled, fit

logs = fit(model := compiled(metrics=["accuracy", "auc"]), epochs=2)
Path(f"results-{os.environ['RANK']}.pickle").write_bytes(pickle.dumps((model.device.type, logs)))
