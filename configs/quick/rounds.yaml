# The egg paper's system with three small detectors, for `cst-d2 rounds` on a CPU. docs/rounds.md has what it reaches.
DATA:
  LABELED: blood_cells/data.yaml
  LABELED_COUNT: 8
  UNLABELED_COUNT: 80
ROUNDS: 2
MEMBERS:
  gfl: {PRESET: small}
  cascade: {PRESET: small}
  htc: {PRESET: small}
