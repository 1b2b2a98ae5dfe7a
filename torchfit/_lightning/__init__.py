"""Runs a LightningModule's own steps, hooks and optimizer, without importing Lightning.

`steps` stands in for the Model's steps, and `hooks` is the callback that calls the module's hooks. `module`
gives it a stand-in for its Trainer, and `schedulers` reads what `configure_optimizers` returns.
"""

from torchfit._lightning.module import has_lightning_steps
from torchfit._lightning.steps import Lightning

__all__ = ["Lightning", "has_lightning_steps"]
