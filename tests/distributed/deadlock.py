"""One process fails while the other waits for it in a collective of the script's own."""

from datetime import timedelta

import torch
import torch.distributed as dist

import torchfit
from torchfit._distributed import group


class Summing(torchfit.Callback):
    def on_epoch_end(self, epoch, logs):
        if self.process_rank:
            raise KeyError("broken")
        dist.all_reduce(torch.ones(1))


group._PATIENCE = timedelta(seconds=1)
model = torchfit.Model(torch.nn.Linear(1, 1))
model.compile(loss="mse")
model.fit(torch.ones(4, 1), torch.ones(4, 1), verbose=0, callbacks=[Summing()])
