_BASE_: ../base.yaml
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
