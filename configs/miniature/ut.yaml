# Neither the cycle nor DCR: Unbiased Teacher.
_BASE_: cst.yaml
SEMISUPNET:
  PAIRS: 1
  DCR:
    ENABLED: False
OUTPUT_DIR: output/miniature/ut
