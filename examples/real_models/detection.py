"""Train a torchvision detector: its losses are logged one by one, and mAP scores its boxes."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

import torchfit


def scene():
    """A bright square in a dark image."""
    image, (left, top) = 0.2 * torch.rand(3, 64, 64), torch.randint(24, (2,)).tolist()
    image[:, top : top + 40, left : left + 40] = 1
    return image, {"boxes": torch.tensor([[left, top, left + 40.0, top + 40]]), "labels": torch.tensor([1])}


def batches(count):
    scenes = [scene() for _ in range(count)]
    return DataLoader(scenes, batch_size=4, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))


torchfit.set_random_seed(0)
# A tiny backbone keeps this quick. A stock detector, such as fasterrcnn_resnet50_fpn, runs the same way.
backbone = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.Conv2d(8, 8, 5, padding=2), nn.ReLU())
backbone.out_channels = 8
anchors = AnchorGenerator(sizes=((40,),), aspect_ratios=((1.0,),))
detector = FasterRCNN(backbone, num_classes=2, min_size=64, rpn_anchor_generator=anchors)
test = batches(6)

model = torchfit.Model(detector)
model.compile(optimizer="adamw", learning_rate=1e-3, metrics=[MeanAveragePrecision()])
model.fit(batches(32), epochs=5)
print(f"mAP: {model.evaluate(test, return_dict=True, verbose=0)['map']:.2f}")
print("Boxes in each image:", [len(result["boxes"]) for result in model.predict(test)])
