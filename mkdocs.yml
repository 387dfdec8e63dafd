site_name: surgery
site_description: Run unmodified PyTorch models on several devices
use_directory_urls: false  # so that site/index.html works without a server
hooks: [docs/hooks.py]  # it makes the paths below relative to the repository
watch: [README.md, surgery]

nav:
  - Home: README.md
  - Guide:
      - docs/guide/one-call.md
      - docs/guide/by-hand.md
      - docs/guide/training.md
      - docs/guide/fine-tuning.md
      - docs/guide/checkpoints.md
      - docs/guide/graphs.md
      - docs/guide/checking.md
  - Reference:
      - docs/reference/passes.md
      - docs/reference/api.md
      - docs/reference/commands.md
      - docs/reference/limits.md
      - docs/reference/performance.md
      - docs/reference/glossary.md
  - Extending:
      - docs/extending/writing-a-pass.md
      - docs/extending/writing-a-rule.md
  - Internals:
      - docs/internals/architecture.md
      - docs/internals/contributing.md

validation:  # --strict turns each warning into an error
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the pages load nothing from other hosts
  features: [content.code.copy, navigation.sections]
extra_css: [docs/assets/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            line_length: 80
