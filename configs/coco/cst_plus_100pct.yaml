# Not a row of the paper, and NOT MEASURED on COCO.
_BASE_: cst_plus_1pct.yaml
DATASETS:
  CROSS_DATASET: True
  TRAIN_LABEL: [coco_2017_train]
  TRAIN_UNLABEL: [coco_2017_unlabel]
DATALOADER:
  SUP_PERCENT: 100.0
SOLVER:
  MAX_ITER: 180000
SEMISUPNET:
  BURN_UP_STEP: 72000
OUTPUT_DIR: output/coco/cst_plus_100pct
