# T1 is compared with S2, and T2 with S1.
_BASE_: cst.yaml
SEMISUPNET:
  DCR:
    PARTNER: other_student
OUTPUT_DIR: output/ablations/table6_other_student
