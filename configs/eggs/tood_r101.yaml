_BASE_: gfl_r101.yaml
MODEL:
  DETECTOR: TOOD
  RESNETS:
    DEFORM_MODULATED: True
  DENSE:
    ATSS_SHARE: 0.4  # four epochs
    CLIP_BEFORE_NMS: False
OUTPUT_DIR: output/eggs/tood_r101
