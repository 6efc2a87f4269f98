_BASE_: base.yaml
MODEL:
  DETECTOR: CascadeRCNN
  WEIGHTS: timm://hrnet_w32.ms_in1k
  BACKBONE:
    BODY: hrnet_w32
    NECK: hrfpn
    HRFPN_ROUNDS_UP: False
OUTPUT_DIR: output/eggs/cascade_hrnet
