# environment.yml for NVIDIA GPUs. The versions are the same, which are the tested ones.
name: cst_d2
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6=cuda*
  - pytorch=2.10=cuda*
  - torchvision
  - pip
