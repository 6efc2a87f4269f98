# The recipe of `cst-d2 train`, which adds what follows from the data and the device. docs/training.md explains both.
_BASE_: ../base.yaml
MODEL:
  RPN:
    POSITIVE_FRACTION: 0.5
  ROI_HEADS:
    FOCAL_GAMMA: 0.0
DATASETS:
  CROSS_DATASET: True
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False  # an image without boxes teaches background
INPUT:
  ZOOM: (0.67, 1.5)
  BLEND_PROB: 0.5
  PASTED_OBJECTS: 6
  STRONG:
    BLUR_SIGMA: (0.1, 1.0)
    ERASINGS: []  # they would wipe out small objects whose labels remain
SOLVER:
  OPTIMIZER: adamw
  BASE_LR: 0.001  # at 2 labelled images a step
  BACKBONE_LR_FACTOR: 0.1
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_VALUE: 10.0
SEMISUPNET:
  AVERAGE_IN_BURN_IN: True
  BBOX_THRESHOLD: 0.5
  CLASS_QUOTA: 0.7
  UNSURE_THRESHOLD: 0.1
  UNSUP_LOSS_WEIGHT: 1.0
TEST:
  RESULT: best
