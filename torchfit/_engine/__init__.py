"""Runs one call. It gets a `Setup`, which describes the call, and never sees the Model.

- `loop` is the one batch loop. `fit` runs it for each epoch, and `inference` to evaluate and to predict.
- `setup` describes a call, and `objectives` holds the compiled losses and metrics.
- `training_run` wires the parts of a `fit`, `preflight` checks them, and `resume` shows them to a backup.
- `scored_pass` joins a step to its tracker, `predictions` gathers outputs, and `hooks` fits callbacks in.
- `planner` and `spread` are where `_fast/` and `_distributed/` plug in. `plan` records what was chosen.
"""
