"""`cst-d2 masks`: makes masks from boxes."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cst_d2.commands.options import DATA_HELP, Images, OutFile, Overwrite
from cst_d2.utils.installation import need_detectron2


def command(
    data: Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)],
    out: OutFile,
    model: Annotated[str | None, Option(help="Another SAM 2 than tiny, by hub name or folder; or ellipse.")] = None,
    split: Annotated[str | None, Option(help="By default train, if the data has splits.")] = None,
    images: Images = None,
    overwrite: Overwrite = False,
) -> None:
    """Give every box a mask, and write COCO JSON. Run it again to go on after a stop."""
    need_detectron2()
    from cst_d2.pseudo_masks.segmenters import DEFAULT_MODEL
    from cst_d2.pseudo_masks.write import write_masks

    write_masks(data, out, model or DEFAULT_MODEL, split=split, images=images, overwrite=overwrite)
