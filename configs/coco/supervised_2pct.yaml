_BASE_: ut_2pct.yaml
SEMISUPNET:
  UNSUP_LOSS_WEIGHT: 0.0
OUTPUT_DIR: output/coco/supervised_2pct
