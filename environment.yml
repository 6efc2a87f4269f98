# What only conda-forge has: Detectron2, with a PyTorch that it was built against.
# `./run` builds this, or environment-cuda.yml for an NVIDIA driver or CONDA_OVERRIDE_CUDA, and adds the project with pip.
# With your own conda:
#     conda env create -f environment.yml    # or environment-cuda.yml
#     conda activate cst_d2 && pip install -e ".[train]"
name: cst_d2
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6=cpu*
  - pytorch=2.10=cpu*
  - torchvision
  - pip
