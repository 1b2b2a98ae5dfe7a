"""Train a new head on a frozen, pretrained ResNet-18, then its convolutions at a lower rate."""

import timm
import torch

import torchfit

torchfit.set_random_seed(0)
# Noisy stripes, which run across in class 0 and down in class 1.
labels, stripes = torch.arange(64) % 2, torch.randn(64, 1, 64, 1).expand(-1, 3, -1, 64)
images = stripes.where(labels.view(-1, 1, 1, 1) == 0, stripes.mT) + 0.3 * torch.randn(64, 3, 64, 64)

resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
resnet.requires_grad_(False)  # its BatchNorm layers then keep their statistics too
resnet.fc.requires_grad_(True)

model = torchfit.Model(resnet)
model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"], learning_rate=1e-2)
model.fit(images, labels, batch_size=16, epochs=2, validation_split=0.25)

for layer in resnet.modules():
    if isinstance(layer, torch.nn.Conv2d):  # BatchNorm stays frozen, as it should on so few images
        layer.requires_grad_(True)
model.optimizer.learning_rate = 1e-5
model.fit(images, labels, batch_size=16, initial_epoch=2, epochs=4, validation_split=0.25)
