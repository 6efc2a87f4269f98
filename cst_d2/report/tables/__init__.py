"""The paper's Tables 1 to 6, filled in from run folders."""
