"""Gives the first layer of trained weights another number of channels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Normalisation(NamedTuple):
    mean: Sequence[float]
    std: Sequence[float]


def repeated_filters(weight_oihw: Tensor, channels: int) -> Tensor:
    """Sums the filters' channels for grey, else repeats them in turn, scaled to keep the response's size."""
    if channels == 1:
        return weight_oihw.sum(dim=1, keepdim=True)
    have = weight_oihw.shape[1]
    return weight_oihw[:, torch.arange(channels) % have] * (have / channels)


def equivalent_filters(weight_oihw: Tensor, before: Normalisation, after: Normalisation) -> tuple[Tensor, Tensor]:
    """A ViT's new patch filters, and what to add to their bias, so that it responds to an image as it did.

    Further channels start without effect. A channel that the image lacks is taken to be the mean of those that it has.
    """
    old_mean_i, old_std_i, new_mean_c, new_std_c = (torch.tensor(x, dtype=torch.float64) for x in (*before, *after))
    old_from_new_ic = torch.eye(len(old_mean_i), len(new_mean_c), dtype=torch.float64)
    old_from_new_ic[len(new_mean_c) :] = 1 / len(new_mean_c)
    on_pixels_oihw = weight_oihw.double() / old_std_i.view(-1, 1, 1)
    filters_ochw = torch.einsum("oihw,ic->ochw", on_pixels_oihw, old_from_new_ic * new_std_c)
    return filters_ochw, on_pixels_oihw.sum((2, 3)) @ (old_from_new_ic @ new_mean_c - old_mean_i)
