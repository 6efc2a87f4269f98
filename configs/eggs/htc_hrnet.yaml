_BASE_: cascade_mask_hrnet.yaml
MODEL:
  ROI_BOX_CASCADE_HEAD:
    HYBRID: True
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.001
OUTPUT_DIR: output/eggs/htc_hrnet
