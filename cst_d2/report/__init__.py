"""A run, or a comparison of runs, as one HTML page. Needs neither PyTorch nor Detectron2."""

from cst_d2.report.page import write_report

__all__ = ["write_report"]
