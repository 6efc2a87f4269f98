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
"""The keys that fit a run to the machine that it is on."""

NO_EFFECT = (
    *MACHINE,
    "MODEL.ROI_HEADS.NUM_CLASSES",  # the data decides it
    "OUTPUT_DIR",
    "SOLVER.LOG_PERIOD",
    "SOLVER.PROBE_PERIOD",
    "TEST.CACHE_MEGABYTES",  # it only saves time, and is fitted to the free memory
    "TEST.EVAL_PERIOD",
    "TRACKERS",
)
"""The keys in which two runs may differ and still be the same experiment."""

_FIXED_PREFIXES = (
    "INPUT.FORMAT",
    "INPUT.TILES.",
    "MODEL.",
    "SEED",
    "SEMISUPNET.CONTROL",
    "SEMISUPNET.PAIRS",
    "SOLVER.OPTIMIZER",
)
# A key under MODEL with one of these words in its name leaves the network's layers as they are.
_CAP_WORDS = ("TOPK", "THRESH")
_LOSS_WORDS = ("BATCH_SIZE", "FRACTION", "LOSS", "GAMMA", "BETA")


def refused_changes(first: dict[str, Any], now: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Returns the differences between two configs with which a run cannot be resumed.

    Args:
        first: The config that the run was started with.
        now: The config that it is to be resumed with.

    Returns:
        The dotted key, the first value and the present value of each difference.
    """
    first_values = dict(flatten(first))
    changes = []
    for key, value in flatten(now):
        first_value = first_values.get(key, value)
        if _is_fixed(key) and json.dumps(first_value) != json.dumps(value):  # as JSON, a tuple equals a list
            changes.append((key, first_value, value))
    return changes


def _is_fixed(key: str) -> bool:
    if key in (*NO_EFFECT, "MODEL.WEIGHTS") or any(word in key for word in _CAP_WORDS + _LOSS_WORDS):
        return False
    return key.startswith(_FIXED_PREFIXES)


def network_settings(cfg: dict[str, Any]) -> dict[str, Any]:
    """Returns what a checkpoint needs beside its weights to detect as it did, as plain values by dotted key."""
    prefixes = ("MODEL.", "INPUT.FORMAT", "INPUT.MIN_SIZE", "INPUT.MAX_SIZE")
    settings = {key: value for key, value in flatten(cfg) if key.startswith(prefixes) and key != "MODEL.WEIGHTS"}
    return json.loads(json.dumps(settings))


def scoring_settings(cfg: dict[str, Any]) -> dict[str, str]:
    """Returns the settings that may change on resuming and that scores depend on, as JSON text by dotted key."""
    settings = {}
    for key, value in flatten(cfg):
        is_cap = key.startswith("MODEL.") and any(word in key for word in _CAP_WORDS)
        if ("TEST" in key or is_cap) and key not in (*NO_EFFECT, "DATASETS.TEST"):
            settings[key] = json.dumps(value)
    return settings
