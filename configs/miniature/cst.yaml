# The CST paper's method in miniature, for minutes on one core. benchmarks/miniature.py makes its data and runs it, and
# docs/evidence.md lists how it departs from the paper.
_BASE_: ../base.yaml
MODEL:  # the stem and first stage of a narrow ResNet, from random weights and without a pyramid
  WEIGHTS: ""
  PIXEL_MEAN: [80.0, 80.0, 80.0]
  PIXEL_STD: [64.0, 64.0, 64.0]
  BACKBONE:
    NAME: build_resnet_backbone
    FREEZE_AT: 0
  RESNETS:
    OUT_FEATURES: [res2]
    STEM_OUT_CHANNELS: 32
    RES2_OUT_CHANNELS: 32
    WIDTH_PER_GROUP: 16
  ANCHOR_GENERATOR:
    SIZES: [[20]]
    ASPECT_RATIOS: [[1.0]]
  RPN:
    IN_FEATURES: [res2]
    BATCH_SIZE_PER_IMAGE: 32
    PRE_NMS_TOPK_TRAIN: 64
    PRE_NMS_TOPK_TEST: 64
    POST_NMS_TOPK_TRAIN: 24
    POST_NMS_TOPK_TEST: 24
  ROI_HEADS:
    IN_FEATURES: [res2]
    BATCH_SIZE_PER_IMAGE: 24
  ROI_BOX_HEAD:
    POOLER_TYPE: ROIAlign  # torchvision's kernel, which is the quicker one on so few channels
    POOLER_RESOLUTION: 5
    FC_DIM: 128
DATASETS:
  TRAIN: [glyphs/train.json]
  TEST: [glyphs/val.json]
DATALOADER:
  SUP_PERCENT: 3.0
  RANDOM_DATA_SEED_PATH: ""
  NUM_WORKERS: 0
INPUT:
  MIN_SIZE_TRAIN: (52, 56, 60, 64)
  MIN_SIZE_TEST: 64
  STRONG:  # the paper's blur and erasings would wipe out whole letters
    BLUR_SIGMA: (0.1, 1.0)
    ERASINGS: [[0.7, 0.01, 0.04, 0.3, 3.3], [0.5, 0.004, 0.04, 0.1, 6.0], [0.3, 0.004, 0.04, 0.05, 8.0]]
SOLVER:
  IMG_PER_BATCH_LABEL: 4
  IMG_PER_BATCH_UNLABEL: 4
  OPTIMIZER: adamw
  BASE_LR: 0.002
  MAX_ITER: 2100
  WARMUP_ITERS: 100
  CHECKPOINT_PERIOD: 450
  LOG_PERIOD: 100
  PROBE_PERIOD: 100
  AMP:
    ENABLED: False
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_VALUE: 5.0
SEMISUPNET:
  BURN_UP_STEP: 900
  BBOX_THRESHOLD: 0.5
  UNSUP_LOSS_WEIGHT: 2.0
  EMA_KEEP_RATE: 0.99
  AVERAGE_IN_BURN_IN: True  # so that the control, whose burn-in never ends, has the same average
TEST:
  EVAL_PERIOD: 450
OUTPUT_DIR: output/miniature/cst
