# Not a row of the paper, and NOT MEASURED on COCO: the default detector and recipe of `cst-d2 train` (docs/training.md)
# on the paper's split, for eight GPUs. Its encoder was pretrained on far more images than the paper's ResNet.
_BASE_: ../custom/vit_large.yaml
DATASETS:
  CROSS_DATASET: False
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
DATALOADER:
  SUP_PERCENT: 1.0
  FILTER_EMPTY_ANNOTATIONS: True  # as the published splits assume
INPUT:
  MIN_SIZE_TRAIN: (896,)
  MAX_SIZE_TRAIN: 896
  MIN_SIZE_TEST: 896
  MAX_SIZE_TEST: 896
  CACHE:
    MEGABYTES: 64000
    FIRST_VIEWS: 512
    VIEWS_PER_STEP: 16.0
SOLVER:
  IMG_PER_BATCH_LABEL: 64
  IMG_PER_BATCH_UNLABEL: 64
  MAX_ITER: 60000
SEMISUPNET:
  BURN_UP_STEP: 24000
  VOTE_ZOOMS: (1.33, 1.0)  # as the plan of `cst-d2 train` has it for small objects
TEST:
  RESULT: last  # the validation set is the test set here, and so must choose nothing
  CACHE_MEGABYTES: 0
OUTPUT_DIR: output/coco/cst_plus_1pct
