# The same network on larger images, for one GPU.
_BASE_: vit_small.yaml
INPUT:
  CACHE:
    MEGABYTES: 4000
    VIEW_SIZE: 640
    VIEWS_PER_STEP: 2.0
SOLVER:
  IMG_PER_BATCH_LABEL: 8
  IMG_PER_BATCH_UNLABEL: 8
