"""Replaces layers in a network that has been built."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn


class Replacement:
    """A mixin for a layer that takes over the settings and weights of another `layer`, under the same keys."""

    def __init__(self, layer: nn.Module) -> None:
        vars(self).update(vars(layer))


def replace_modules(model: nn.Module, kinds: Collection[type], convert: Callable[[Any], nn.Module]) -> nn.Module:
    """Replaces, in place, each module of `model` whose type is exactly one of `kinds` by `convert(module)`.

    Returns:
        The model, or its replacement if it is of such a type itself.
    """
    modules = list(model.modules())
    replacements = {id(module): convert(module) for module in modules if type(module) in kinds}
    for parent in modules:
        for name, child in parent._modules.items():
            parent._modules[name] = replacements.get(id(child), child)
        for attribute in vars(parent).values():
            if isinstance(attribute, list):  # Detectron2's FPN calls its layers through plain lists
                attribute[:] = [replacements.get(id(item), item) for item in attribute]
    return replacements.get(id(model), model)
