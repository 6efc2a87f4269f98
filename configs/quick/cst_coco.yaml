_BASE_: base.yaml
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
DATALOADER:
  SUP_PERCENT: 50.0
  RANDOM_DATA_SEED_PATH: ""  # a seeded draw, which fits a cut of COCO too
OUTPUT_DIR: output/quick/cst_coco
