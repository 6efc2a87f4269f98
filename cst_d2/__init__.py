"""Semi-supervised object detection on Detectron2. docs/python.md describes the calls.

A name is imported when it is first used, so `import cst_d2` is quick and needs no PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import cst_d2_compat

if TYPE_CHECKING:
    from cst_d2.api import add_cst_config, evaluate, export_model, load, predict, score, suggest, train
    from cst_d2.report.trainer import CycleTrainer

__all__ = ["CycleTrainer", "add_cst_config", "evaluate", "export_model", "load", "predict", "score", "suggest", "train"]

cst_d2_compat.install()  # for a clone that is not installed, and for a process that began before `pip install`


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "cst_d2.report.trainer" if name == "CycleTrainer" else "cst_d2.api"
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
