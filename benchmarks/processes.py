"""Time a training step on several CPU processes, beside hand-written DDP and FSDP2 loops.

    torchrun --nproc-per-node 2 benchmarks/processes.py

Both sides train with Adam on tensors in memory, add up the loss and the hits, and take turns. A run's time is
that of a warm epoch, and the median is shown. Sharded, the last column is one process's share of the bytes of
weights and optimizer state.
"""

import argparse
import copy
import statistics
import time
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import torchfit


def mlp(*widths):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(128, 10)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, batch_first=True) for _ in range(2)
        )

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


# The module, its inputs for a number of rows, the batch size over all processes, and the steps of an epoch.
JOBS = {
    "small-mlp": (lambda: mlp(64, 64, 32, 10), lambda rows: torch.randn(rows, 64), 64, 400),
    "wide-mlp": (lambda: mlp(784, 1024, 1024, 10), lambda rows: torch.randn(rows, 784), 256, 30),
    "transformer": (Transformer, lambda rows: torch.randint(1000, (rows, 32)), 32, 30),
}


def by_hand(module, x, y, size, shard):
    if shard:  # the same blocks as torchfit takes
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for block in getattr(module, "blocks", module):
            if sum(one.numel() for one in block.parameters()) >= 1 << 16:
                fully_shard(block, mesh=mesh)
        module = fully_shard(module, mesh=mesh)
    else:
        module = DistributedDataParallel(module)
    optimizer = torch.optim.Adam(module.parameters())
    for _ in range(2):
        dist.barrier()
        start, sums = time.perf_counter(), [0.0, 0.0]
        for rows in torch.arange(len(x)).split(size):
            rows = rows.chunk(dist.get_world_size())[dist.get_rank()]
            optimizer.zero_grad()
            output, labels = module(x[rows]), y[rows]
            loss = F.cross_entropy(output, labels)
            loss.backward()
            optimizer.step()
            sums[0] += loss.item() * len(rows)
            sums[1] += (output.argmax(1) == labels).sum().item()
        dist.all_reduce(totals := torch.tensor(sums))
    return time.perf_counter() - start, totals[0].item() / len(x), optimizer


def with_torchfit(module, x, y, size, shard):
    model, times = torchfit.Model(module, "cpu", shard=shard), []
    model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"])
    clock = torchfit.callbacks.LambdaCallback(on_epoch_end=lambda *_: times.append(time.perf_counter()))
    history = model.fit(x, y, size, epochs=2, shuffle=False, verbose=0, callbacks=[clock])
    return times[1] - times[0], history.history["loss"][-1], model.optimizer


def share_held(optimizer):
    held = [one for weight, state in optimizer.state.items() for one in (weight, *state.values()) if one.ndim]
    own = sum(one.to_local().untyped_storage().nbytes() for one in held)
    return own / sum(one.numel() * one.element_size() for one in held)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--engines", nargs="+", choices=["DDP", "FSDP2"], default=["DDP", "FSDP2"])
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    for engine in options.engines:
        for name in options.jobs:
            build, inputs, size, steps = JOBS[name]
            torch.manual_seed(0)
            module, x, y = build(), inputs(size * steps), torch.randint(10, (size * steps,))
            runs = [
                [
                    train(copy.deepcopy(module), x, y, size, engine == "FSDP2")
                    for train in (by_hand, with_torchfit)
                ]
                for _ in range(options.runs)
            ]
            (_, their_loss, _), (_, our_loss, optimizer) = runs[0]
            assert abs(our_loss - their_loss) < 0.02 * their_loss, (our_loss, their_loss)
            theirs, ours = (1000 * statistics.median(run[side][0] for run in runs) / steps for side in (0, 1))
            held = f"  holds {share_held(optimizer):.3f}" if engine == "FSDP2" else ""
            if dist.get_rank() == 0:
                times = f"by hand {theirs:6.2f} ms  torchfit {ours:6.2f} ms"
                print(f"{engine:<6}{name:<12} {times}  {theirs / ours:.2f}x{held}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
