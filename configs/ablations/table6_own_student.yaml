# T1 is compared with S1, and T2 with S2.
_BASE_: cst.yaml
SEMISUPNET:
  DCR:
    PARTNER: own_student
OUTPUT_DIR: output/ablations/table6_own_student
