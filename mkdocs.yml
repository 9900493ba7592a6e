site_name: fastkl
site_dir: build/site
use_directory_urls: false # So that the pages also open straight from the disk.
strict: true
exclude_docs: tools/
watch: [fastkl]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Getting started: index.md
      - command-line.md
      - data.md
      - volumes.md
  - Guides:
      - optimizers.md
      - distributed.md
      - federated.md
      - Deployment: deployment.md
      - privacy.md
      - checkpoints.md
  - Measurements:
      - results.md
      - papers.md
      - speed.md
  - Reference:
      - algorithms.md
      - architecture.md
      # docs/tools/reference.py adds the API's pages here.

hooks: [docs/tools/reference.py, docs/tools/figures.py]

theme:
  name: material
  font: false # No page loads anything from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that code hosts make, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/tools/shared_docstrings.py]
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
