"""`cst-d2 fetch`: downloads pretrained weights for machines that have no network."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cst_d2.commands.options import KeyValues
from cst_d2.utils.errors import UserError
from cst_d2.utils.installation import need_detectron2

_WAYS_OUT = (
    "Check the name, that this machine reaches the network (through HTTPS_PROXY if it needs one), and that "
    "HF_HUB_OFFLINE is not set. Or copy ~/.cache/huggingface and ~/.torch from a machine that has the weights."
)


def command(
    settings: KeyValues = None,
    config_file: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Of train_net.py or of `rounds`. May be repeated.")
    ] = None,
    model: Annotated[str | None, Option(help="Without a config: as for `train`.")] = None,
    preset: Annotated[str | None, Option(help="Without a config: as for `train`.")] = None,
    masks: Annotated[bool, Option("--masks", help="Also the SAM 2 model of `masks` and `--corners`.")] = False,
) -> None:
    """Download the pretrained weights that a config or `train` needs, for use on machines without a network."""
    need_detectron2()
    from cst_d2.pseudo_masks.segmenters import DEFAULT_MODEL, ELLIPSE, Sam2
    from cst_d2.rounds.downloads import needs_of_config, needs_of_train
    from cst_d2.runs.weight_files import read_weights

    overrides = settings or []
    if config_file and (model or preset):
        raise UserError("A config names its own weights, so --config-file takes no --model or --preset.")
    if len(overrides) % 2:
        raise UserError(f"A config follows --config-file, and settings come in KEY VALUE pairs, but got: {overrides}")
    if config_file:
        all_needs = [needs_of_config(file, overrides) for file in config_file]
    else:
        all_needs = [needs_of_train(model, preset, overrides)]
    weights = {source for needs in all_needs for source in needs.weights}
    mask_models = {name for needs in all_needs for name in needs.mask_models} - {ELLIPSE}
    if masks:
        mask_models.add(DEFAULT_MODEL)

    failures = []
    for load, names in ((read_weights, weights), (Sam2, mask_models)):
        for name in sorted(names):
            try:
                load(name)  # as training does, so that it lands in the same cache and is known to be whole
                print(f"Ready: {name}", flush=True)
            except UserError as error:
                failures.append(_describe_failure(name, error))
    if failures:
        raise UserError("\n".join([*failures, _WAYS_OUT]))
    print("Nothing else is needed. Where there is no network, set HF_HUB_OFFLINE=1, which saves waiting for one.")


def _describe_failure(name: str, error: UserError) -> str:
    """Returns an error's message, or its cause where the message would send the user to this very command."""
    if "cst-d2 fetch" not in str(error):
        return str(error)
    cause = str(error.__cause__).partition("\n")[0].rstrip(".")
    return f"The download of {name} failed: {cause}."
