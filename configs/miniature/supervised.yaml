# The control: the same steps, moving average and labelled views, and no unlabelled image.
_BASE_: ut.yaml
SEMISUPNET:
  UNSUP_LOSS_WEIGHT: 0.0
OUTPUT_DIR: output/miniature/supervised
