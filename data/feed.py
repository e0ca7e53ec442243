"""From a loader's batch to the model's input on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diptych import dist
from diptych.data.loader import Batch
from diptych.data.views import on_device as device_views
from diptych.data.views.maker import ViewMaker, normalize


class Feed:
    def __init__(self, views: ViewMaker, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype) -> None:
        self.views, self.mean, self.std, self.dtype = views, mean, std, dtype
        self.device = dist.get_device()
        self.stream = torch.cuda.Stream() if self.device.type == "cuda" else None

    def __call__(self, batch: Batch) -> tuple[list[Tensor], Tensor]:
        """The normalised views, and the labels, masks or boxes."""
        *views, labels = self._copy([*batch.views, batch.labels])
        if self.views.legend or self.views.makes_targets:
            labels = views.pop()
        if self.views.on_device:
            *crops, params_bvp = views
            views = [device_views.finish(crop, params_bvp[:, v], self.views.strengths) for v, crop in enumerate(crops)]
        return [normalize(view, self.mean, self.std, self.dtype) for view in views], labels.long()

    def pixels(self, images_bchw: Tensor) -> Tensor:
        """Undo the normalisation, for pictures: (B, H, W, C) in 0-1, on the CPU."""
        return images_bchw.detach().cpu().float().permute(0, 2, 3, 1) * torch.tensor(self.std) + torch.tensor(self.mean)

    def _copy(self, tensors: list[Tensor]) -> list[Tensor]:
        """The host runs ahead of a GPU, so on a stream of their own the copies overlap the previous step."""
        if self.stream is None:
            return [dist.send_to(tensor, self.device) for tensor in tensors]
        with torch.cuda.stream(self.stream):
            copies = [tensor.to(self.device, non_blocking=True) for tensor in tensors]
        current = torch.cuda.current_stream()
        current.wait_stream(self.stream)
        for copy in copies:
            copy.record_stream(current)  # or the allocator could hand its memory to the next copy too early
        return copies
