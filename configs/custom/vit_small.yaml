# A light detector on a frozen DINOv2-S: minutes on a CPU. docs/detectors.md explains the recipe.
_BASE_: base.yaml
MODEL:
  DETECTOR: LightGFL
  FUSE_IN_PAIRS: True
  WEIGHTS: timm://vit_small_patch14_dinov2.lvd142m
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_frozen_vit
    BODY: vit_small_patch14_dinov2
    DETAIL_WEIGHTS: timm://resnet18.tv_in1k
    EIGHT_BITS: True
  FPN:
    OUT_CHANNELS: 64
  DENSE:
    IN_FEATURES: [p3, p4, p5]
    NUM_CONVS: 2
    NMS_THRESH: 0.55
    REFINE: True
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.02
INPUT:
  FORMAT: RGB
  BLEND_PROB: 0.0
  PASTED_OBJECTS: 0
  CACHE:
    MEGABYTES: 2600
    VIEW_SIZE: 384  # at most
    UNLABELED_VIEWS: 2
    TURN_PROB: 0.5
  STRONG:
    JITTER: (0.3, 0.3, 0.4, 0.0)
    JITTER_PROB: 0.5  # at 1, images as they are lie at the edge of what is learned, and boxes come out too large
    GRAY_PROB: 0.0
    BLUR_PROB: 0.0
SOLVER:
  IMG_PER_BATCH_LABEL: 4
  IMG_PER_BATCH_UNLABEL: 4
  IMG_PER_PASS: 8
  OPTIMIZER: muon
  BASE_LR: 0.004
  WEIGHT_DECAY: 0.25
  CLIP_GRADIENTS:
    CLIP_VALUE: 5.0
SEMISUPNET:
  CONTROL: True
  VOTE_ZOOMS: (1.0, 1.0)  # the first is enlarged for small objects
  REGRESS_PSEUDO_BOXES: True
  UNSURE_THRESHOLD: 0.15
  BBOX_THRESHOLD: 0.2  # votes score low, and so it is mostly the quota that decides
TEST:
  AMP: True
  CACHE_MEGABYTES: 1200
