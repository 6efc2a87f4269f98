"""Pieces of work that are done once for given inputs. Each owns a folder."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cst_d2.files import digest, write_json

logger = logging.getLogger(__name__)
_NOTE = "stage.json"


def run_stage(root: Path, name: str, inputs: Any, work: Callable[[Path], object]) -> Path:
    """Have `work` fill the folder `name`, or go on with it, unless it is finished for these `inputs`.

    What was made from other inputs may have taken days. It moves to superseded/, and comes back if they do.
    """
    folder, key = root / name, digest(inputs)

    def shelf(of: str) -> Path:
        return root / "superseded" / f"{name.replace('/', '-')}-{of[:12]}"

    def state() -> dict[str, Any]:
        return json.loads((folder / _NOTE).read_bytes()) if (folder / _NOTE).exists() else {"key": key, "done": False}

    if (old := state()["key"]) != key:
        shelf(old).parent.mkdir(exist_ok=True)
        logger.info("%s: its inputs have changed. What it held is now in %s.", name, folder.rename(shelf(old)))
    if not folder.exists() and shelf(key).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        shelf(key).rename(folder)
    if state()["done"]:
        logger.info("%s: finished before.", name)
        return folder
    logger.info("\n%s", name)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / _NOTE, {"key": key, "done": False})
    work(folder)
    write_json(folder / _NOTE, {"key": key, "done": True})
    return folder
