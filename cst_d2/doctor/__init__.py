"""`cst-d2 doctor`: checks that this machine is ready, and that its GPU computes what its CPU does."""
