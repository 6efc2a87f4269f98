# The batch and loss weight are those of Unbiased Teacher's own VOC config.
_BASE_: cst_voc.yaml
SOLVER:
  IMG_PER_BATCH_LABEL: 16
  IMG_PER_BATCH_UNLABEL: 16
  IMG_PER_PASS: 2
INPUT:
  STRONG:  # as Unbiased Teacher's code ran
    SWAP_RED_AND_BLUE: True
    UNIFORM_RATIOS: True
SEMISUPNET:
  PAIRS: 1
  DCR:
    ENABLED: False
  UNSUP_LOSS_WEIGHT: 2.0
OUTPUT_DIR: output/voc/ut_voc
