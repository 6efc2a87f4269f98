# Each teacher teaches its own student, weighted by the other teacher.
_BASE_: cst.yaml
SEMISUPNET:
  CYCLE: False
OUTPUT_DIR: output/miniature/dcr_only
