"""Replaces the layers of a built network."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn


class Replacement:
    """Mixin for a layer that takes over another's settings and weights, under the same state dict keys."""

    def __init__(self, layer: nn.Module) -> None:
        vars(self).update(vars(layer))


def replace_modules(model: nn.Module, kinds: Collection[type], convert: Callable[[Any], nn.Module]) -> nn.Module:
    """Replaces each module whose type is exactly one of `kinds` by `convert(module)`. Returns the resulting model."""
    modules = list(model.modules())
    new = {id(module): convert(module) for module in modules if type(module) in kinds}
    for parent in modules:
        parent._modules.update({name: new[id(child)] for name, child in parent._modules.items() if id(child) in new})
        for value in vars(parent).values():
            if isinstance(value, list):  # Detectron2's FPN calls its layers through plain lists
                value[:] = [new.get(id(item), item) for item in value]
    return new.get(id(model), model)
