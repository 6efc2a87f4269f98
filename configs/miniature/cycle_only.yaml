# The cycle without DCR.
_BASE_: cst.yaml
SEMISUPNET:
  DCR:
    ENABLED: False
OUTPUT_DIR: output/miniature/cycle_only
