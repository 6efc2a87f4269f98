_BASE_: cascade_hrnet.yaml
MODEL:
  MASK_ON: True
OUTPUT_DIR: output/eggs/cascade_mask_hrnet
