"""Checkpoints that are stored as their layout, and are filled with seeded numbers."""

import math
import zlib

import numpy as np
import torch


def filled(layout, name=""):
    """A tensor is "@" and its shape, with ":" and its type unless that is float32; or "=" and a list of its rows."""
    if isinstance(layout, dict) and "=" in layout:
        return torch.tensor(layout["="])
    if isinstance(layout, dict):
        return {int(key) if key.isdigit() else key: filled(value, key) for key, value in layout.items()}
    if not (isinstance(layout, str) and layout.startswith("@")):
        return layout
    sides, _, dtype = layout[1:].partition(":")
    shape = [int(side) for side in sides.split()]
    name_in_network = name.split(".", 2)[-1]  # so that all networks have the same frozen part
    draw = np.random.RandomState(zlib.crc32(name_in_network.encode())).uniform(-1, 1, shape)
    if "." not in name:  # the optimiser's moments and counts
        values = np.full(shape, 0.01)
    elif len(shape) > 1:
        values = draw * math.sqrt(3 / math.prod(shape[1:]))
    else:
        values = 0.1 * abs(draw) + name.endswith(("weight", "running_var"))
    return torch.tensor(values).to(getattr(torch, dtype or "float32"))
