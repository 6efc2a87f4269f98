_BASE_: htc_hrnet.yaml
MODEL:
  WEIGHTS: timm://resnext101_64x4d.tv_in1k
  BACKBONE:
    BODY: resnet
    NECK: fpn
  RESNETS:
    NUM_GROUPS: 64
    WIDTH_PER_GROUP: 4
    DEFORM_ON_PER_STAGE: [False, True, True, True]
SOLVER:
  IMG_PER_PASS: 4
OUTPUT_DIR: output/eggs/htc_x101
