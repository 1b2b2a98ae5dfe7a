"""Runs a LightningModule's own steps, hooks and optimizer, without importing Lightning."""

from torchfit._lightning.module import has_lightning_steps
from torchfit._lightning.steps import Lightning

__all__ = ["Lightning", "has_lightning_steps"]
