# Also the supervised row of VOC-additional, which has the same labelled images.
_BASE_: ut_voc.yaml
SEMISUPNET:
  UNSUP_LOSS_WEIGHT: 0.0
OUTPUT_DIR: output/voc/supervised_voc
