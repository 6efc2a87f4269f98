"""`cst-d2 models`: the detectors that `--model` names."""

import json

from cst_d2.commands.options import AsJson
from cst_d2.config.models import MODELS


def command(as_json: AsJson = False) -> None:
    """List the detectors that --model takes, with their sizes."""
    rows = {name: model.description() for name, model in MODELS.items()}
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    print(f"{'--model':<20}{'parameters':>12}{'GFLOPs':>9}  masks  size")
    for name, row in rows.items():
        masks = "yes" if row["masks"] else "no"
        print(f"{name:<20}{row['parameters']:>12,}{row['gflops']:>9.1f}  {masks:<5}  {row['size']}")
    print("Trainable parameters with 11 classes; billions of multiply-accumulates at 1280×800, without attention.")
