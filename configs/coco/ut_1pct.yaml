_BASE_: cst_1pct.yaml
SEMISUPNET:
  PAIRS: 1
  DCR:
    ENABLED: False
OUTPUT_DIR: output/coco/ut_1pct
