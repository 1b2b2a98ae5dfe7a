"""Keras's callbacks, with Keras's arguments, and those for MLflow, W&B and Optuna."""

# To add a callback, give it a file and export it here. These files serve several callbacks:
#   _base.py       the base class with every hook, and small shared helpers
#   _dispatch.py   calls the hooks, with the logs of `_lazy_logs.py` on an accelerator
#   _monitor.py    decides whether a logged value has improved
#   _progress.py   all printing; `_bar.py` and `_figure.py` hold what needs tqdm and matplotlib
#   _tracking.py   the life of a tracker's run; `_step_values.py` measures the steps that it logs

from torchfit.callbacks._backup import BackupAndRestore
from torchfit.callbacks._base import Callback
from torchfit.callbacks._csv_logger import CSVLogger
from torchfit.callbacks._early_stopping import EarlyStopping, TerminateOnNaN
from torchfit.callbacks._history import History
from torchfit.callbacks._lambda import LambdaCallback
from torchfit.callbacks._learning_rate import LearningRateScheduler, ReduceLROnPlateau
from torchfit.callbacks._mlflow import MLflow
from torchfit.callbacks._model_checkpoint import ModelCheckpoint
from torchfit.callbacks._optuna import OptunaPruning
from torchfit.callbacks._progress import ProgbarLogger
from torchfit.callbacks._swap_ema import SwapEMAWeights
from torchfit.callbacks._tensorboard import TensorBoard
from torchfit.callbacks._wandb import WandB

__all__ = [
    "BackupAndRestore",
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "History",
    "LambdaCallback",
    "LearningRateScheduler",
    "MLflow",
    "ModelCheckpoint",
    "OptunaPruning",
    "ProgbarLogger",
    "ReduceLROnPlateau",
    "SwapEMAWeights",
    "TensorBoard",
    "TerminateOnNaN",
    "WandB",
]
