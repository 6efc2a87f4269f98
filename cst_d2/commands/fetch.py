"""`cst-d2 fetch`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cst_d2.commands.options import KeyValues, need_detectron2
from cst_d2.utils.errors import UserError


def command(
    settings: KeyValues = None,
    config_file: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Of train_net.py or of `rounds`. May be repeated.")
    ] = None,
    model: Annotated[str | None, Option(help="Without a config: as for `train`.")] = None,
    preset: Annotated[str | None, Option(help="Without a config: as for `train`.")] = None,
    masks: Annotated[bool, Option("--masks", help="Also the default model of `masks`.")] = False,
) -> None:
    """Download the pretrained weights that a config or `train` needs, for use on machines without a network."""
    need_detectron2()
    from cst_d2.pseudo_masks.segmenters import DEFAULT_MODEL, ELLIPSE, Sam2
    from cst_d2.rounds.downloads import needs_of_config, needs_of_train
    from cst_d2.runs.weight_files import read_weights

    if config_file and (model or preset):
        raise UserError("A config names its own weights, so --config-file takes no --model or --preset.")
    if len(pairs := settings or []) % 2:
        raise UserError(f"A config follows --config-file, and settings come in KEY VALUE pairs, but got: {pairs}")
    needs = [needs_of_config(file, pairs) for file in config_file or ()] or [needs_of_train(model, preset, pairs)]
    weights = {source for each in needs for source in each.weights}
    mask_models = {name for each in needs for name in each.mask_models} | ({DEFAULT_MODEL} if masks else set())
    failures = []
    for load, names in ((read_weights, weights), (Sam2, mask_models - {ELLIPSE})):
        for name in sorted(names):
            try:
                load(name)  # as training does, so that it lands in the same cache and is known to be whole
                print(f"Ready: {name}", flush=True)
            except UserError as error:
                failures.append(str(error))
    if failures:
        raise UserError("\n".join(failures))
    print("Nothing else is needed. Where there is no network, set HF_HUB_OFFLINE=1, which saves waiting for one.")
