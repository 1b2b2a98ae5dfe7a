site_name: torchfit
strict: true
theme: readthedocs
plugins:
  - search
  - mkdocstrings
nav:
  - index.md
  - from-keras.md
  - data.md
  - metrics.md
  - optimizers.md
  - callbacks.md
  - custom-steps.md
  - saving.md
  - evaluating.md
  - model-selection.md
  - real-models.md
  - scaling.md
  - distributed.md
  - tuning.md
  - performance.md
  - architecture.md
  - reference.md
