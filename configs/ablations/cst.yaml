# The whole method at the ablations' batch: the last row of Tables 4, 5 and 6.
_BASE_: ../coco/cst_1pct.yaml
SOLVER:
  IMG_PER_BATCH_LABEL: 16
  IMG_PER_BATCH_UNLABEL: 16
  IMG_PER_PASS: 2
OUTPUT_DIR: output/ablations/cst
