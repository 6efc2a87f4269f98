_BASE_: cst_5pct.yaml
SEMISUPNET:
  PAIRS: 1
  DCR:
    ENABLED: False
OUTPUT_DIR: output/coco/ut_5pct
