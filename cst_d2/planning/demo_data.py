"""The generated images of `cst-d2 demo`, on which the tutorial and the notebook also train. It needs no PyTorch."""

import itertools
from pathlib import Path

from cst_d2.datasets.generated import write_shapes
from cst_d2.utils.errors import UserError

_IMAGE_COUNTS = {"labeled": 5, "unlabeled": 200, "val": 60}


def write_demo_data(folder: Path) -> None:
    """Writes images into `folder`'s labeled, unlabeled and val, with labeled.json and val.json beside them."""
    for seed, (role, count) in enumerate(_IMAGE_COUNTS.items()):
        write_shapes(folder / role, count, seed)
    (folder / "unlabeled.json").unlink()


def demo_folder(out: Path | None) -> Path:
    """Returns `out`, which must be new or empty, or else the first free one of output/demo, output/demo2, ..."""
    if out is None:
        names = itertools.chain(["demo"], (f"demo{number}" for number in itertools.count(2)))
        return next(Path("output", name) for name in names if not Path("output", name).exists())
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty. Choose another --out.")
    return out
