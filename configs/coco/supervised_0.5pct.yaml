_BASE_: ut_0.5pct.yaml
SEMISUPNET:
  UNSUP_LOSS_WEIGHT: 0.0
OUTPUT_DIR: output/coco/supervised_0.5pct
