site_name: torchfit
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would come from a CDN
extra_css: [style.css]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            group_by_category: false
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}  # for "x, y: ..."
nav:
  - Start:
      - index.md
      - from-keras.md
  - Guides:
      - data.md
      - metrics.md
      - optimizers.md
      - callbacks.md
      - tracking.md
      - saving.md
      - predicting.md
      - evaluating.md
      - model-selection.md
      - tuning.md
      - custom-steps.md
      - real-models.md
      - scaling.md
      - distributed.md
  - Recipes:
      - recipes.md
  - Reference:
      - reference.md
      - performance.md
      - architecture.md
