from cst_d2.planning.pipeline import train_on_files  # noqa: F401
