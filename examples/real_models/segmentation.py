"""Segment with a torchvision model. Pixels labelled 255 count in no loss or metric."""

import torch
from torch import nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import torchfit

torchfit.set_random_seed(0)
images = nn.functional.interpolate(torch.rand(32, 3, 2, 2), size=48)
masks = images.argmax(1)  # the strongest colour
masks[:, 22:26] = 255

model = torchfit.Model(lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3))
model.compile(loss=nn.CrossEntropyLoss(ignore_index=255), metrics=["accuracy", torchfit.metrics.MeanIoU(3)])
model.fit(images, masks, batch_size=8, epochs=3)
print("Predicted masks:", model.predict(images)["out"].argmax(1).shape)
