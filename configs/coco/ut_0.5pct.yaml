_BASE_: cst_0.5pct.yaml
INPUT:
  STRONG:  # as Unbiased Teacher's code ran
    SWAP_RED_AND_BLUE: True
    UNIFORM_RATIOS: True
SEMISUPNET:
  PAIRS: 1
  BURN_UP_STEP: 2000  # as in Unbiased Teacher's own config
  DCR:
    ENABLED: False
OUTPUT_DIR: output/coco/ut_0.5pct
