site_name: fheaccel
site_description: Fully homomorphic encryption for stock PyTorch models
theme:
  name: material
  font: false
  features: [navigation.tabs, content.code.copy]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Start:
      - start/install.md
      - start/first-model.md
      - start/fhe.md
      - start/glossary.md
  - Guides:
      - guides/own-model.md
      - guides/tables.md
      - guides/text.md
      - guides/arrays.md
      - guides/serving.md
      - guides/gpus.md
      - guides/several-gpus.md
      - guides/chips.md
      - guides/errors.md
  - Reference:
      - reference/python.md
      - reference/commands.md
      - reference/public.md
      - reference/layers.md
      - reference/ciphertexts.md
      - reference/integers.md
      - reference/precision.md
      - reference/inputs.md
      - reference/workloads.md
      - reference/chips.md
      - reference/gpu.md
      - reference/process.md
  - Results:
      - results/index.md
      - results/speed.md
      - results/accuracy.md
      - results/h100.md
      - results/ranks.md
      - results/accelerators.md
  - Internals:
      - internals/architecture.md
      - internals/compile.md
      - internals/bootstrap.md
      - internals/generation.md
      - internals/ranks.md
      - internals/cuda.md
      - internals/virtual-gpu.md
      - internals/chip-kernels.md
      - internals/projection.md
      - internals/files.md
      - internals/protocol.md
      - internals/security.md
