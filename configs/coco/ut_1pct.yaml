_BASE_: cst_1pct.yaml
INPUT:
  STRONG:  # as Unbiased Teacher's code ran
    SWAP_RED_AND_BLUE: True
    UNIFORM_RATIOS: True
SEMISUPNET:
  PAIRS: 1
  DCR:
    ENABLED: False
OUTPUT_DIR: output/coco/ut_1pct
