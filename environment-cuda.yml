# environment.yml for NVIDIA GPUs. The ranges let the solver pick a build that suits the installed driver.
name: cst_d2
channels:
  - conda-forge
dependencies:
  - python>=3.11,<3.13
  - detectron2=0.6=cuda*
  - pytorch>=2.6
  - torchvision
  - pip
