_BASE_: cst_voc.yaml
DATASETS:
  TRAIN_UNLABEL: [voc_2012_trainval, coco_2017_for_voc20]
OUTPUT_DIR: output/voc/cst_voc_additional
