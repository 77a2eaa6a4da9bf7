site_name: tfh5rl
theme: readthedocs
nav:
  - index.md
  - reading.md
  - keys.md
  - layouts.md
  - video.md
  - windows.md
  - keras.md
  - transforms.md
  - policies.md
  - curation.md
  - augmentation.md
  - recording.md
  - file-format.md
  - command-line.md
  - performance.md
  - scale.md
  - migrating.md
  - architecture.md
  - api.md
validation:
  anchors: warn
  omitted_files: warn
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
            members_order: source
            filters: public
