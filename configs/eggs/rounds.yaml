# The egg paper's whole system, for `cst-d2 rounds`: five detectors, pseudo-masks, three rounds of pseudo-labels.
DATA:
  LABELED: eggs/labels.json
  UNLABELED: eggs/test
  HOLD_OUT: 0.15
ROUNDS: 3
MEMBERS:
  tood_r101: {CONFIG: tood_r101.yaml}
  gfl_r101: {CONFIG: gfl_r101.yaml}
  cascade_hrnet: {CONFIG: cascade_hrnet.yaml}
  htc_hrnet: {CONFIG: htc_hrnet.yaml}
  htc_x101: {CONFIG: htc_x101.yaml}
FINE_TUNE:
  LENGTH: 0.5  # five epochs, with the learning rate cut after the third and the fourth
  WITH_VALIDATION: False  # the paper's is True, which leaves nothing to score the rounds on
FUSION:  # that of `cst-d2 fuse --preset eggs`
  IOU: 0.55
  MIN_SCORE: 0.55
  ABSTAIN_BELOW: 0.1
  THRESHOLD: 0.55
  FALLBACK: tood_r101
