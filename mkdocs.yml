# `make docs` builds the manual into build/site/, which opens from the disk.
site_name: PreLowD-HPC
# It holds links to the repository's files, so that a relative link works both there and in the site.
docs_dir: .mkdocs
site_dir: build/site
use_directory_urls: false
strict: true
exclude_docs: "*.jsonl"
not_in_nav: /results/*/*.md
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      execute: true
      allow_errors: false
      cache: false  # its key is the notebook alone, so a change to the package would go untested
      include_source: true
      remove_tag_config: {remove_input_tags: [check]}  # a cell that is removed whole would not run
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - Index: docs/README.md
  - Tutorials:
      - docs/tutorials/forecast.ipynb
      - docs/tutorials/study.md
  - How-to guides:
      - docs/how-to/fit-and-forecast.md
      - docs/how-to/cluster.md
      - docs/how-to/tables-and-report.md
      - docs/how-to/plugins.md
      - docs/how-to/troubleshooting.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/data-files.md
      - docs/reference/discovery.md
      - docs/reference/solvers.md
      - docs/reference/shocks.md
      - docs/reference/neural-operators.md
      - docs/reference/equations.md
      - docs/reference/studies.md
  - Measured results:
      - docs/results/discovery.md
      - docs/results/forecasts.md
      - docs/results/neural-operators.md
      - docs/results/performance.md
      - Files and commands: results/README.md
  - docs/contributing.md
  - CHANGELOG.md
