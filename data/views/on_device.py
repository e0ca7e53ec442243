"""Colour, blur and flips for a whole batch on the device, from the parameters that the loader drew."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.data.views import params as vp


def finish(crops_bhwc: Tensor, params_bp: Tensor, strengths: vp.Strengths) -> Tensor:
    """What `views.finish` gives for each image, as floats in 0-1. It never asks the device for a value."""
    x = crops_bhwc / 255 if crops_bhwc.dtype == torch.uint8 else crops_bhwc
    batch, height, width, channels = x.shape

    def column(index: int) -> Tensor:
        return params_bp[:, index].view(batch, 1, 1, 1)

    if strengths.jitter_p or strengths.grey_p:
        mean = x.mean((1, 2), keepdim=True)
        if channels == 3:
            matrix_b33 = params_bp[:, vp.MATRIX :].view(batch, 3, 4)[..., :3]
            x = (x.flatten(1, 2) @ matrix_b33.mT).view_as(x)
            mean = sum(mean[..., c : c + 1] * vp.LUMA[c] for c in (1, 2)) + mean[..., :1] * vp.LUMA[0]
        else:
            x = x * column(vp.GAIN)
        x = (x + column(vp.PULL) * mean).clamp(0, 1)
    if strengths.blur_p:
        x = _blur(x, params_bp[:, vp.SIGMA], vp.blur_radius((height, width)))
    if strengths.solarize_p:
        x = torch.where(column(vp.SOLARIZE) > 0, torch.minimum(x, 1 - x), x)
    x = torch.where(column(vp.FLIP_X) > 0, x.flip(2), x)
    if strengths.rotate_p:
        x = torch.where(column(vp.FLIP_Y) > 0, x.flip(1), x)
        if height == width:
            x = torch.where(column(vp.TRANSPOSE) > 0, x.transpose(1, 2), x)
    return x


def _blur(x_bhwc: Tensor, sigma_b: Tensor, radius: int) -> Tensor:
    """One grouped convolution along each axis. A sigma of 0 gives a kernel that changes nothing."""
    batch, height, width, channels = x_bhwc.shape
    offsets = torch.arange(-radius, radius + 1, device=x_bhwc.device)
    logits = -0.5 * (offsets / sigma_b[:, None].clamp_min(1e-3)).square()
    kernels = logits.masked_fill(offsets.abs() > (3 * sigma_b[:, None]).ceil(), -torch.inf).softmax(1)
    kernels = kernels[:, None].expand(-1, channels, -1).reshape(batch * channels, 1, 1, -1)
    planes = F.pad(x_bhwc.permute(0, 3, 1, 2).reshape(1, -1, height, width), (radius,) * 4, mode="reflect")
    planes = F.conv2d(F.conv2d(planes, kernels, groups=len(kernels)), kernels.mT, groups=len(kernels))
    return planes.view(batch, channels, height, width).permute(0, 2, 3, 1)
