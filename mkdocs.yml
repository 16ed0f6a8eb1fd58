site_name: vlmpack
use_directory_urls: false  # so that the site can be opened from a folder
hooks: [scripts/site_hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
nav:
  - README.md
  - docs/concepts.md
  - Guides:
      - docs/from-trl.md
      - docs/command-line.md
      - docs/own-loop.md
      - docs/reinforcement-learning.md
      - docs/your-data.md
      - docs/scaling.md
      - docs/checking.md
      - docs/troubleshooting.md
      - docs/tutorial.md
  - docs/other-tools.md
  - docs/performance.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/commands.md
      - docs/reference/options.md
      - docs/reference/data-formats.md
      - docs/reference/beyond-chat.md
      - docs/reference/datasets.md
      - docs/reference/cache.md
      - docs/reference/planning.md
      - docs/reference/loaders.md
      - docs/reference/trainers.md
      - docs/reference/models.md
      - docs/reference/model-table.md
      - docs/reference/large-data.md
      - docs/reference/checks.md
      - docs/reference/frameworks.md
  - CHANGELOG.md
  - docs/architecture.md
