site_name: lowbit
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: material
  font: false
hooks: [tools/front_page.py]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/fence_examples.py]
            heading_level: 3
            show_root_toc_entry: false
            show_root_full_path: false
            show_source: false
            separate_signature: true
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - Round:
      - rounding.md
      - random-stream.md
      - frameworks.md
      - quantization.md
      - linear.md
      - models.md
      - training.md
      - optimizers.md
  - Stay in range:
      - stensor.md
      - stensor-rules.md
  - Find the overflow:
      - overflow.md
      - overflow-drift.md
      - overflow-flan-t5.md
      - overflow-flax.md
      - formats.md
  - Model files:
      - command-line.md
      - checkpoints.md
  - performance.md
  - plugins.md
  - api.md
  - architecture.md
  - contributing.md
