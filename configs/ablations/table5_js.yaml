# Jensen-Shannon divergence in place of the L1 distance.
_BASE_: cst.yaml
SEMISUPNET:
  DCR:
    MEASURE: js
OUTPUT_DIR: output/ablations/table5_js
