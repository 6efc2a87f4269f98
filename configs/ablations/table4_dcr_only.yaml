# Each teacher teaches its own student, weighted by the other teacher.
_BASE_: cst.yaml
SEMISUPNET:
  CYCLE: False
OUTPUT_DIR: output/ablations/table4_dcr_only
