"""All that `run_eagerly=True` turns off. The rest of torchfit runs without this folder.

`planner` chooses among the paths, and says why in `model.plan`:

| Path | Files |
|---|---|
| Whole batches | `gathering`, and `device_cache` for a GPU |
| Image batches | `image_batches`, which reads with `image_files` and transforms with `augmentation` |
| Coalesced metrics | `coalescing` |
| Fused optimizer | `fused` |
| Captured step | `training` and `step_recording`, with `forms` and `branches` to tell which recording fits |
| Captured forward | `inference` |
| Trimmed padding | `trimming` |
| Own batch size | `batch_size`, with the proof in `rows`; `pieces` cuts a batch that is too large |

The last four need pure code, which `watch` finds out with the lists in `trusted`. The `guard` follows the
names in `code_facts` to all that the code can reach, and keeps a `snapshot` of it. A recording is made by
`recording` and `recorder`, tuned by `layers` (with `gru`), `channels_last`, `pooling`, `kernels` and
`folding`, and run as a `program`.
`torch_internals` holds the uses of torch's private parts.
"""

from torchfit._fast.planner import FastPlanner

__all__ = ["FastPlanner"]
