"""PyTorch Geometric's layers for graphs with many types, on covey's grouped products."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

__all__ = ["take_over"]

Model = TypeVar("Model", bound="torch.nn.Module")


def take_over(model: Model) -> Model:
    """Make the model's HeteroLinear, HeteroDictLinear, RGCNConv and HGTConv layers call covey.

    The model is changed in place and returned. It keeps its parameters, hooks and state dict.
    A subclass of those layers keeps its class, but such layers inside it are taken over.

    Raises:
        TypeError: `model` is no torch module.
        ValueError: It has none of those layers.
        NotImplementedError: An RGCNConv aggregates otherwise than by sum, mean, min or max.
    """
    from covey.pyg._layers import replace_classes

    replace_classes(model)
    return model
