"""From a user's files to a run's config, for `cst-d2 train` and `cst-d2 rounds`."""
