"""Time one epoch and one evaluation of each real model, by torchfit and by its hand-written loop.

The models have random weights and the batches are ready, so nothing is downloaded and no loader is timed.
The two take turns from the same weights, and must agree on the score.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import torchfit


class Job(NamedTuple):
    module: nn.Module
    batch: Callable  # makes one
    run: Callable  # (module, batch, device) -> the loss, logits and labels
    loss: object = None


def hugging_face(kind, config, labels, shift=False):
    def batch():
        tokens = torch.randint(1000, (8, 64))
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels(tokens)}

    def run(module, batch, device):
        batch = {key: value.to(device) for key, value in batch.items()}
        output, truth = module(**batch), batch["labels"]
        return output.loss, *((output.logits[:, :-1], truth[:, 1:]) if shift else (output.logits, truth))

    return Job(kind(config), batch, run)


def text():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    return hugging_face(DistilBertForSequenceClassification, DistilBertConfig(), lambda ids: ids[:, 0] % 2)


def tagging():
    from transformers import DistilBertConfig, DistilBertForTokenClassification

    config = DistilBertConfig(num_labels=9)
    return hugging_face(
        DistilBertForTokenClassification, config, lambda ids: (ids % 9).where(ids < 800, -100)
    )


def language():
    from transformers import GPT2Config, GPT2LMHeadModel

    return hugging_face(GPT2LMHeadModel, GPT2Config(n_layer=6), torch.clone, shift=True)


def classify(module, batch, device):
    logits, labels = module(batch[0].to(device)), batch[1].to(device)
    return F.cross_entropy(logits, labels), logits, labels


def resnet():
    import timm

    module = timm.create_model("resnet18", num_classes=10)
    return Job(
        module, lambda: (torch.randn(16, 3, 96, 96), torch.randint(10, (16,))), classify, "crossentropy"
    )


def segmentation():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    def batch():
        masks = torch.randint(6, (4, 128, 128))
        return torch.randn(4, 3, 128, 128), masks.where(masks < 5, 255)

    def run(module, batch, device):
        logits, masks = module(batch[0].to(device))["out"], batch[1].to(device)
        return loss(logits, masks), logits.movedim(1, -1), masks

    loss = nn.CrossEntropyLoss(ignore_index=255)
    return Job(lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=5), batch, run, loss)


def detection():
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    def batch():
        target = {"boxes": torch.tensor([[20.0, 30, 200, 180]]), "labels": torch.tensor([1])}
        return list(torch.rand(2, 3, 320, 320)), [target, target]

    def run(module, batch, device):
        images = [image.to(device) for image in batch[0]]
        targets = [{key: value.to(device) for key, value in target.items()} for target in batch[1]]
        if module.training:
            return sum(module(images, targets).values()), None, None
        boxes = module(images)
        module.train().backbone.eval()  # a detector gives its losses in train mode alone
        loss = sum(module(images, targets).values())
        module.eval()
        return loss, boxes, targets

    return Job(fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=2), batch, run)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 128), nn.Linear(128, 4)

    def forward(self, packed):
        return self.head(self.lstm(packed)[1][0][-1])


def lstm():
    def batch():
        rows = [torch.randn(length, 32) for length in torch.randint(5, 50, (32,))]
        return nn.utils.rnn.pack_sequence(rows, enforce_sorted=False), torch.randint(4, (32,))

    return Job(Reader(), batch, classify, "crossentropy")


def graphs():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCN

    def batch():
        parts = (
            (torch.randn(30, 16), torch.randint(30, (2, 90)), torch.randint(4, (30,))) for _ in range(64)
        )
        return Batch.from_data_list([Data(x, edges, y=y) for x, edges, y in parts])

    def run(module, batch, device):
        batch = copy.copy(batch).to(device)
        logits = module(batch.x, batch.edge_index)
        return F.cross_entropy(logits, batch.y), logits, batch.y

    return Job(GCN(16, 64, 3, 4), batch, run, "crossentropy")


JOBS = {job.__name__: job for job in (text, tagging, language, resnet, segmentation, detection, lstm, graphs)}


def mean_average_precision():
    from torchmetrics.detection import MeanAveragePrecision

    return MeanAveragePrecision()


def by_hand(job, module, batches, device, detects):
    """An epoch and an evaluation, each with its mean loss and its metric."""
    optimizer = torch.optim.Adam(module.parameters(), 1e-5)
    metric = mean_average_precision() if detects else None
    for training in (True, False):
        module.train(training)
        total = hits = count = 0
        for batch in batches:
            with torch.set_grad_enabled(training):
                loss, output, labels = job.run(module, batch, device)
            if training:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            total += loss.item()
            if not detects:
                hits += (output.argmax(-1) == labels).sum().item()
                count += ((labels != -100) & ((labels != 255) | (job.loss is None))).sum().item()
            elif not training:
                metric.update(output, labels)
    return metric.compute()["map"].item() if detects else hits / count


def by_torchfit(job, module, batches, device, detects):
    model, metric = torchfit.Model(module, device), mean_average_precision() if detects else "accuracy"
    model.compile(torch.optim.Adam(module.parameters(), 1e-5), job.loss, [metric])
    model.fit(batches, verbose=0)
    return model.evaluate(batches, verbose=0, return_dict=True)["map" if detects else "accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"some of {', '.join(JOBS)}")
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    print(f"{'job':<14}{'by hand':>10}{'torchfit':>10}{'ratio':>8}")
    for name in options.jobs:
        torch.manual_seed(0)
        job = JOBS[name]()
        batches = [job.batch() for _ in range(options.batches)]
        times, scores = {by_hand: [], by_torchfit: []}, {}
        for turn in range(options.runs + 1):  # the first warms up
            for contender in list(times)[:: -1 if turn % 2 else 1]:
                module = copy.deepcopy(job.module).to(options.device)
                torch.manual_seed(1)
                start = time.perf_counter()
                data = batches if turn else batches[:1]
                scores[contender] = contender(job, module, data, options.device, name == "detection")
                times[contender].append(time.perf_counter() - start)
        if abs(scores[by_hand] - scores[by_torchfit]) > 0.02:
            sys.exit(f"Refused: the two disagree on {name}, with {list(scores.values())}.")
        theirs, ours = (statistics.median(spans[1:]) for spans in times.values())
        print(f"{name:<14}{theirs:>9.2f}s{ours:>9.2f}s{ours / theirs:>8.2f}")


if __name__ == "__main__":
    main()
