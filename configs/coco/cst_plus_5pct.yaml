# Not a row of the paper, and NOT YET MEASURED on COCO.
_BASE_: cst_plus_1pct.yaml
DATALOADER:
  SUP_PERCENT: 5.0
SEMISUPNET:
  BURN_UP_STEP: 12000
OUTPUT_DIR: output/coco/cst_plus_5pct
