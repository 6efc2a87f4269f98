"""Which settings may change when a run is resumed, and what a change affects."""

import json
from typing import Any

from cst_d2.utils.dotted import flatten

MACHINE = (
    "DATALOADER.NUM_WORKERS",
    "MODEL.DEVICE",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.COMPILE",
    "SOLVER.IMG_PER_PASS",
)
"""These fit a run to the machine that it is on."""

NO_EFFECT = (
    *MACHINE,
    *("OUTPUT_DIR", "SOLVER.LOG_PERIOD", "SOLVER.PROBE_PERIOD", "TEST.EVAL_PERIOD", "TRACKERS"),
    "MODEL.ROI_HEADS.NUM_CLASSES",  # the data decides it
)
"""Runs that differ only in these are the same experiment."""

_FIXED = (
    "MODEL.",
    "SEED",
    "INPUT.FORMAT",
    "INPUT.TILES.",
    "SEMISUPNET.PAIRS",
    "SEMISUPNET.CONTROL",
    "SOLVER.OPTIMIZER",
)
# Parts of the names of MODEL keys that leave the network as it is.
_CAPS, _LOSSES = ("TOPK", "THRESH"), ("BATCH_SIZE", "FRACTION", "LOSS", "GAMMA", "BETA")


def refused_changes(first: dict[str, Any], now: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """The key, first value and present value of each difference between two configs that a resume cannot take."""
    before = dict(flatten(first))
    return [
        (key, before[key], value)
        for key, value in flatten(now)
        if key.startswith(_FIXED)
        and key not in (*NO_EFFECT, "MODEL.WEIGHTS")
        and not any(word in key for word in _CAPS + _LOSSES)
        and json.dumps(before.get(key, value)) != json.dumps(value)
    ]


def network_settings(cfg: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint needs beside its weights to detect as it did, by dotted key."""
    kept = ("MODEL.", "INPUT.FORMAT", "INPUT.MIN_SIZE", "INPUT.MAX_SIZE")
    plain = json.loads(json.dumps(dict(flatten(cfg["MODEL"], "MODEL.")) | dict(flatten(cfg["INPUT"], "INPUT."))))
    return {key: value for key, value in plain.items() if key.startswith(kept) and key != "MODEL.WEIGHTS"}


def scoring_settings(cfg: dict[str, Any]) -> dict[str, str]:
    """The settings that a resume may change and that the scores of given weights depend on, each value as JSON."""
    return {
        key: json.dumps(value)
        for key, value in flatten(cfg)
        if key not in (*NO_EFFECT, "DATASETS.TEST")
        and ("TEST" in key or (key.startswith("MODEL.") and any(word in key for word in _CAPS)))
    }
