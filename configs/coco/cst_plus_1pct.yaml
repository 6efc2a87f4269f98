# Not a row of the paper, and NOT YET MEASURED on COCO: what the default recipe of `cst-d2 train` does with unlabelled
# images (docs/training.md), on the paper's network, optimiser and schedule.
_BASE_: cst_1pct.yaml
INPUT:
  ZOOM: (0.67, 1.5)
  BLEND_PROB: 0.5
  PASTED_OBJECTS: 6
  STRONG:
    BLUR_SIGMA: (0.1, 1.0)
    ERASINGS: []
MODEL:
  ROI_HEADS:
    FOCAL_GAMMA: 0.0
SOLVER:
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_VALUE: 10.0
SEMISUPNET:
  AVERAGE_IN_BURN_IN: True
  BBOX_THRESHOLD: 0.5
  CLASS_QUOTA: 0.7
  UNSURE_THRESHOLD: 0.1
  UNSUP_LOSS_WEIGHT: 1.0
OUTPUT_DIR: output/coco/cst_plus_1pct
