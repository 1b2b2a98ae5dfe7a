"""A variational autoencoder with its own train_step, on the 8x8 digits. Runs offline."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import torchfit

LATENT = 8


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, 128), nn.ReLU(), nn.Linear(128, 64))

    def forward(self, pixels):
        mean, log_variance = self.encoder(pixels).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


class VAE(torchfit.Model):
    def test_step(self, pixels):
        logits, mean, log_variance = self(pixels)
        reconstruction = F.binary_cross_entropy_with_logits(logits, pixels, reduction="none").sum(1).mean()
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return {"loss": reconstruction + kl, "reconstruction": reconstruction, "kl": kl}

    def train_step(self, pixels):
        logs = self.test_step(pixels)
        self.optimizer.zero_grad()
        logs["loss"].backward()
        self.optimizer.step()
        return logs  # each number is averaged over the epoch's rows

    def predict_step(self, pixels):
        return self(pixels)[0].sigmoid()


x = (load_digits().data > 7).astype("float32")

torchfit.set_random_seed(0)
model = VAE(Autoencoder())
model.compile(optimizer="adam", learning_rate=5e-3)
model.fit(x, epochs=15, batch_size=64, validation_split=0.1)

print("Digits, and below them their reconstructions:")
for images in (x[:6], model.predict(x[:6], verbose=0)):
    for row in images.reshape(6, 8, 8).swapaxes(0, 1):
        print("  ".join("".join("#" if pixel > 0.5 else "." for pixel in line) for line in row))
    print()
