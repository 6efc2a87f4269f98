# Not a row of the paper, and NOT MEASURED on COCO.
_BASE_: cst_plus_1pct.yaml
DATALOADER:
  SUP_PERCENT: 2.0
OUTPUT_DIR: output/coco/cst_plus_2pct
