# The run of `cst-d2 demo`, which generates and registers its data sets.
_BASE_: base.yaml
DATASETS:
  CROSS_DATASET: True
  TRAIN_LABEL: [demo_labeled]
  TRAIN_UNLABEL: [demo_unlabeled]
  TEST: [demo_val]
SOLVER:
  MAX_ITER: 260
SEMISUPNET:
  BURN_UP_STEP: 160
  BBOX_THRESHOLD: 0.6
TEST:
  EVAL_PERIOD: 80
