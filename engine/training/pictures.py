"""Pictures and histograms for TensorBoard."""

import torch
from torch import Tensor

from diptych.data.feed import Feed
from diptych.data.pixels import to_preview
from diptych.models.methods.base import Inputs, Method
from diptych.utils.tensorboard_log import TensorboardLogger

HISTOGRAM_VALUES = 100_000


def log_pictures(board: TensorboardLogger, feed: Feed, pictures: dict[str, Tensor]) -> None:
    """Batches of normalised images."""
    for name, images_bchw in pictures.items():
        previews = [torch.from_numpy(to_preview(image.numpy())) for image in feed.pixels(images_bchw)]
        board.log_image(name, torch.stack(previews).permute(0, 3, 1, 2))


def log_method(board: TensorboardLogger, feed: Feed, method: Method, inputs: Inputs) -> None:
    """The method's own pictures, and the weights of its backbone's first and last layer."""
    log_pictures(board, feed, method.eval().pictures(inputs))
    method.train()
    filters = [item for item in method.encoder.named_parameters() if item[1].ndim > 1]
    for name, weight in (filters[0], filters[-1]):
        board.log_distribution(name, weight.flatten()[:HISTOGRAM_VALUES])
