"""Pictures and histograms for TensorBoard."""

import torch
from torch import Tensor

from diptych import dist
from diptych.data.feed import Feed
from diptych.data.pixels import to_preview
from diptych.engine.training.step import Stepper
from diptych.utils import hardware
from diptych.utils.modes import evaluating
from diptych.utils.optim.schedules import is_due
from diptych.utils.tensorboard_log import TensorboardLogger

HISTOGRAM_VALUES = 100_000
SHOWN_IMAGES = 13
SHOWN_VIEWS = 4


class BoardPictures:
    def __init__(self, board: TensorboardLogger, every: int) -> None:
        self.board = board
        self.every = every
        self.sample_views: list[Tensor] = []  # of this launch's first batch, which the report shows too
        self.method_pictures: dict[str, Tensor] = {}  # the latest, likewise

    def log(self, step: int, views: list[Tensor], labels: Tensor, feed: Feed, stepper: Stepper) -> None:
        """The first batch's views. Now and then also the method's own pictures, and two layers' weights. Collective."""
        self.board.set_step(step)
        if not self.sample_views:
            self.sample_views = [feed.pixels(view[:SHOWN_IMAGES]) for view in views[:SHOWN_VIEWS]]
            for number, images_bhwc in enumerate(self.sample_views):
                self._log_images(f"view{number}", images_bhwc)
        if step not in (1, stepper.schedule.steps) and not is_due(self.every, step):
            return
        inputs = stepper.prepare(step, views, labels)
        if not dist.is_master():
            return
        with evaluating(stepper.method), hardware.autocast(stepper.precision, stepper.device):
            pictures = stepper.method.pictures(inputs)
        for name, images_bchw in pictures.items():
            images_bhwc = feed.pixels(images_bchw)
            self.method_pictures[name] = images_bhwc[:SHOWN_IMAGES]
            self._log_images(name, images_bhwc)
        filters = [(name, weight) for name, weight in stepper.method.encoder.named_parameters() if weight.ndim > 1]
        for name, weight in (filters[0], filters[-1]):
            self.board.log_distribution(name, weight.flatten()[:HISTOGRAM_VALUES])

    def _log_images(self, name: str, images_bhwc: Tensor) -> None:
        previews = [torch.from_numpy(to_preview(image.numpy())) for image in images_bhwc]
        self.board.log_image(name, torch.stack(previews).permute(0, 3, 1, 2))
