site_name: foreseg
site_description: Class-incremental semantic segmentation
use_directory_urls: false  # so that site/index.html opens from disk
exclude_docs: "*.py"
hooks: [docs/hooks.py]
watch: [src, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false  # no request to a font host
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            members_order: source

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - installing.md
      - tutorial.md
  - How-to:
      - your-own-data.md
      - deep-images.md
      - adding-a-class.md
      - correcting.md
      - choosing-a-method.md
      - importing.md
      - discovering.md
      - predicting.md
      - files.md
      - reproducing-the-paper.md
      - reports.md
      - many-gpus.md
      - writing-a-method.md
  - Explanation:
      - closed-form.md
      - prelearn-stats.md
      - the-method.md
      - visual-segments.md
      - compared-methods.md
      - speed.md
      - architecture.md
  - Results:
      - results/index.md
      - results/adding.md
      - results/methods.md
      - results/importing.md
      - results/discovering.md
      - results/predicting.md
      - results/speed.md
      - results/visual-segments.md
      - results/paper.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/method-api.md
      - settings.md
      - model-folder.md
      - glossary.md
      - papers.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
