"""A segmenter's scores during training."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.configs.settings import Settings
from diptych.data.masks.legend import Legend
from diptych.data.sources.source import Source
from diptych.engine.evaluation.splits import SPLIT_SEED
from diptych.engine.inference.predictor import Predictor
from diptych.engine.tasks.masks.network import MaskNetwork
from diptych.engine.tasks.masks.predicting import MaskScores, predict_masks

STATE_VERSION = 1
SHOWN_IMAGES = 6
SHOWN_SIDE = 256


class MaskMonitor:
    """It scores the whole held-out side, at the masks' own size."""

    def __init__(self, queries: Source, settings: Settings, legend: Legend, window: Size) -> None:
        self.queries = queries
        self.legend = legend
        self.window = window
        self.predictor = Predictor(settings.inputs, settings.compute)
        self.starts_untrained = settings.run.init_weight in (None, "random")
        self.shown = np.random.default_rng(SPLIT_SEED).permutation(len(queries))[:SHOWN_IMAGES].tolist()
        self.latest: dict[str, Any] = {}

    def score_run(self, modules: nn.ModuleDict, step: int, check_for_stop: Callable[[], None]) -> dict[str, float]:
        """The decoder of step 0 is random, so a few images are enough to draw the curve from."""
        queries = self.queries if step else self.queries.subset(self.shown)
        scores = MaskScores(self.legend, queries)
        pictures, count = {}, 0
        network = MaskNetwork(modules["encoder"], modules["head"])
        for finished in predict_masks(network, self.predictor, queries, self.window):
            for prediction in finished:
                if (true_hw := scores.add(prediction)) is None:
                    continue
                count += 1
                if step and prediction.index in self.shown:
                    pictures[prediction.index] = torch.stack([_shrunk(true_hw), _shrunk(prediction.classes_hw)])
        found = scores.finish()
        self.predictor.skipped.update(scores.unusable)
        if step and not found:
            raise UserError("No held-out image has a readable mask with a class in it. Check them, and --void.")
        pictures = {index: pair for part in dist.gather_object(pictures) for index, pair in part.items()}
        self.latest = {"step": step, "images": sum(dist.gather_object(count)), "masks": dict(sorted(pictures.items()))}
        return {"val_miou": 0.0} | {f"val_{name}": value for name, value in found.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "queries": len(self.queries), "latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["queries"] == len(self.queries):
            self.latest = state["latest"]


def _shrunk(classes_hw: np.ndarray) -> torch.Tensor:
    image = Image.fromarray(classes_hw)
    image.thumbnail((SHOWN_SIDE, SHOWN_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    return torch.tensor(np.array(image))
