"""Fine-tune a pretrained image model on a folder, with MixUp, warm-up and EMA, and export it to ONNX."""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import timm
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms import v2

import torchfit

PRETRAINED = "hf-hub:timm/resnet18.a1_in1k"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, help="holds one folder of images for each class")
parser.add_argument("--model", help=f"any name that timm takes; with a folder, {PRETRAINED} by default")
parser.add_argument("--image-size", type=int, help="by default, the size that the model was trained on")
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--learning-rate", type=float, default=3e-4)
parser.add_argument("--output", type=Path, default="runs/images")
args = parser.parse_args()
args.output.mkdir(parents=True, exist_ok=True)

if args.folder is None and args.model is None:  # A tiny, untrained ResNet needs no download.
    torchfit.set_random_seed(0)
    tiny = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    timm.models.save_for_hf(tiny, args.output / "stand-in-model", safe_serialization=True)
    args.model = f"local-dir:{args.output / 'stand-in-model'}"
if args.folder is None:  # Stripes and noise stand in for your photos.
    args.folder, random = args.output / "stand-in", np.random.default_rng(0)
    for name, shape in {"across": (32, 1, 3), "down": (1, 32, 3), "noise": (32, 32, 3)}.items():
        (args.folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(100):
            pixels = np.broadcast_to(random.integers(256, size=shape, dtype=np.uint8), (32, 32, 3))
            Image.fromarray(pixels).save(args.folder / name / f"{number}.png")

torchfit.set_random_seed(0)
network = timm.create_model(args.model or PRETRAINED, pretrained=True)
mean, std = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
size = args.image_size or network.pretrained_cfg["input_size"][-1]
train, validation = torchfit.data.images_from_directory(
    args.folder, size, validation_split=0.2, augment=True, normalize=(mean, std)
)
network.reset_classifier(len(train.class_names))
mixup = v2.MixUp(alpha=0.2, num_classes=len(train.class_names))

model = torchfit.Model(network)
model.compile(
    torchfit.optimizers.AdamW(args.learning_rate, weight_decay=0.05, decay_biases_and_norms=False),
    loss="crossentropy",  # It takes both MixUp's soft targets and validation's class indices.
    metrics=["accuracy"],
    lr_schedule="cosine",
    warmup=0.1,
    use_ema=True,
    ema_momentum=1 - 1 / math.ceil(len(train) / args.batch_size),  # It remembers about one epoch.
)
history = model.fit(
    train,
    batch_size=args.batch_size,
    epochs=args.epochs,
    collate_fn=lambda samples: mixup(*default_collate(samples)),
    validation_data=validation,
    validation_collate_fn=default_collate,
    callbacks=[torchfit.callbacks.SwapEMAWeights()],
)
model.export(args.output / "model.onnx")

# The file holds the network alone. Whoever serves it must prepare the images in the same way.
inputs = {"image_size": size, "mean": mean, "std": std, "class_names": train.class_names}
(args.output / "model.json").write_text(json.dumps(inputs))
model.save_weights(args.output / "model.safetensors")
print(f"Validation accuracy: {history.history['val_accuracy'][-1]:.1%}. The model is in {args.output}.")
