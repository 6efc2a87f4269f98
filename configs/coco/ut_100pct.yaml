_BASE_: cst_100pct.yaml
INPUT:
  STRONG:  # as Unbiased Teacher's code ran
    SWAP_RED_AND_BLUE: True
    UNIFORM_RATIOS: True
SEMISUPNET:
  PAIRS: 1
  DCR:
    ENABLED: False
  UNSUP_LOSS_WEIGHT: 2.0  # as in Unbiased Teacher's own config
OUTPUT_DIR: output/coco/ut_100pct
