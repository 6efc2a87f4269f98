_BASE_: cst_2pct.yaml
SEMISUPNET:
  PAIRS: 1
  DCR:
    ENABLED: False
OUTPUT_DIR: output/coco/ut_2pct
