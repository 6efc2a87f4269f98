# Not a row of the paper: foreground and background averaged separately, as Equation 6 is printed.
_BASE_: cst.yaml
SEMISUPNET:
  NORMALIZER: separate
OUTPUT_DIR: output/ablations/equation6_printed
