"""What all other parts share.

- `contracts` has the types that the layers hand to each other. `output_format` says how an output is read,
  `labels` checks a target against that, and `readings` remembers it.
- `tree` walks nested data, `weights` lists a module's tensors, and `checksums` tells whether they changed.
- `undo` saves and restores state. `modes` sets train and eval mode, and `rng` handles random states.
- `devices` knows what each device can do. `late_checks` checks values there without waiting.
- `replicas` stands for the processes of a run, and `shards` for tensors that are divided among them.
- `rates` sets an optimizer's learning rates, and `clipping` limits its gradients.
- `turns` lets threads share a module.
- `torch_internals` holds the uses of torch's private names.
"""
