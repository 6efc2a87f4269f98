"""Checks that this process can load Detectron2, before a command or a call tries to."""

from importlib.util import find_spec

from cst_d2.utils.errors import UserError
from cst_d2.utils.memory import require_room_to_import


def need_detectron2() -> None:
    """Raises a `UserError` with the way out if Detectron2 is not installed, or cannot be loaded under a `ulimit`."""
    if find_spec("detectron2") is None:
        raise UserError("This needs Detectron2: run `cst-d2 setup` once to install it.")
    require_room_to_import("detectron2.engine")
