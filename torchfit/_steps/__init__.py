"""From a raw batch to loss terms, and to the outputs and targets that metrics score.

- `supervised` is the default step. `batches` tells inputs from targets, `forward` calls the module, and
  `scoring` applies the losses, with `class_weights` and, for a graph's masks, `graphs`.
- `custom` runs the user's own step, and `predicting` that of `predict`, also with `dropout`.
- `first_batch` gathers the evidence from which `_reading/` settles what each output means.
- `mistakes`, `time_axis` and `untrained` explain or refuse common mistakes. `guards` does so on a GPU.
"""
