_BASE_: base.yaml
DATASETS:
  CROSS_DATASET: True
  TRAIN_LABEL: [voc_2007_trainval]
  TRAIN_UNLABEL: [voc_2012_trainval]
  TEST: [voc_2007_test]
OUTPUT_DIR: output/quick/cst_voc
