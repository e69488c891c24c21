site_name: merlin_arrow
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site also opens from disk
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]

nav:
  - Quick start: index.md
  - Guides:
      - Loading parquet: loading.md
      - Pipelines: pipelines.md
      - Operators: operators.md
      - Training: training.md
      - GPUs: gpu.md
      - Scoring: scoring.md
      - Ray: ray.md
      - Remote storage: remote.md
      - Converting: converting.md
      - Tables, columns and schemas: tables.md
      - Tables inside models: models.md
      - Metrics: metrics.md
      - Schema files and validation: schemas.md
      - Writing data: writing.md
      - Vocabularies: vocabularies.md
      - Command line: cli.md
      - Coming from Merlin: merlin.md
  - What to expect:
      - Guarantees: guarantees.md
      - Limits: limits.md
      - Support: support.md
      - Performance: performance.md
  - Reference: reference.md
  - Examples: examples.md
  - Development:
      - Adding a framework: backends.md
      - Architecture: architecture.md
      - Contributing: contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            extensions: [docs/hooks.py:FencedDoctests]
            heading_level: 3
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            show_bases: false
            show_attribute_values: false
            separate_signature: true
            members_order: source
            group_by_category: false
