# Not a row of the paper, and NOT YET MEASURED on COCO.
_BASE_: cst_plus_1pct.yaml
DATALOADER:
  SUP_PERCENT: 0.5
SEMISUPNET:
  BURN_UP_STEP: 1000
OUTPUT_DIR: output/coco/cst_plus_0.5pct
