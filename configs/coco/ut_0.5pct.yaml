_BASE_: cst_0.5pct.yaml
SEMISUPNET:
  PAIRS: 1
  DCR:
    ENABLED: False
OUTPUT_DIR: output/coco/ut_0.5pct
