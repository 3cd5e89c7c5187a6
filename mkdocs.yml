site_name: graftax
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Tasks:
      - clipping.md
      - freezing.md
      - graft.md
      - cookbook.md
      - surgery.md
      - resuming.md
      - checkpoints.md
      - sharding.md
      - precision.md
      - sparse.md
      - writing.md
      - frameworks.md
      - pytorch.md
      - tensorflow.md
      - opt_list.md
      - examples.md
  - Topics:
      - optax.md
      - optimizers.md
      - shampoo.md
      - composing.md
      - hyperparameters.md
      - schedules.md
      - lookup.md
      - packed.md
      - contract.md
      - performance.md
      - architecture.md
  - API reference:
      - api/graftax.md
      - api/contrib.md
      - api/surgery.md
      - api/checkpoint.md
      - api/tree.md
      - api/schedules.md
      - api/losses.md
      - api/interop.md
      - api/others.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_docstring_examples: true
            docstring_section_style: list
