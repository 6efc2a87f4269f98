_BASE_: ut_100pct.yaml
SEMISUPNET:
  UNSUP_LOSS_WEIGHT: 0.0
OUTPUT_DIR: output/coco/supervised_100pct
