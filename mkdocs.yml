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
  - Run a model packed:
      - models.md
      - linear.md
  - Train in few bits:
      - training.md
      - optimizers.md
  - Convert:
      - command-line.md
      - checkpoints.md
  - Find an overflow or drift:
      - overflow.md
      - overflow-drift.md
      - overflow-flan-t5.md
      - overflow-flax.md
      - formats.md
  - Stay in range:
      - stensor.md
      - stensor-rules.md
  - Round and quantize:
      - rounding.md
      - random-stream.md
      - quantization.md
      - frameworks.md
  - performance.md
  - plugins.md
  - api.md
  - architecture.md
  - contributing.md
