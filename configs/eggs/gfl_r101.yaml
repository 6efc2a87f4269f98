_BASE_: base.yaml
MODEL:
  DETECTOR: GFL
  WEIGHTS: timm://resnet101.tv_in1k
  BACKBONE:
    NECK: fpn_p7
  RESNETS:
    DEFORM_ON_PER_STAGE: [False, True, True, True]
  FPN:
    IN_FEATURES: [res3, res4, res5]
  DENSE:
    IN_FEATURES: [p3, p4, p5, p6, p7]
SEMISUPNET:
  BBOX_THRESHOLD: 0.3  # for whoever turns on the cycle
OUTPUT_DIR: output/eggs/gfl_r101
