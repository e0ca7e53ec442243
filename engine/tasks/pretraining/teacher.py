"""--teacher: loads the frozen network that a student learns from, and works out the student's targets."""

import dataclasses
import logging
import time

import numpy as np
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import ComputeSettings, InputSettings
from diptych.data.sources.source import Source
from diptych.engine.evaluation.features import principal_axes
from diptych.engine.inference.building import build_frozen, prepare_for_inference
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Predictor, Results, join
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.weights import read_weights
from diptych.models.backbones.joined import Adapter
from diptych.models.methods.distill import DistillTargets
from diptych.utils import hardware

log = logging.getLogger("diptych")

SAMPLE_IMAGES = 512  # on which the teacher's main axes are found
MOST_CACHED_IMAGES = 500_000  # 256 MB in every checkpoint, at 128 numbers an image


class Teacher:
    """Everything here is collective."""

    def __init__(self, name: str | None, compute: ComputeSettings, source: Source) -> None:
        if not name or name == "random":
            raise UserError("This method needs trained weights to learn from. Give them as --teacher.")
        try:
            weights = dist.together(lambda: read_weights(name))
        except UserError as error:
            raise UserError(str(error).replace("--init_weight", "--teacher")) from None
        self.name = name
        self.source = source
        network, self.inputs = build_frozen({}, weights, source, hardware.weight_dtype(compute.precision))
        self.network = prepare_for_inference(network, dist.get_device())
        self.model = Model(self.network, Predictor(self.inputs, compute, quick_decoding=True))

    def fit_targets(self, draft: Draft) -> DistillTargets:
        """Also decides on --teacher_cache, by how long the teacher took over a sample."""
        order = np.random.default_rng(draft["seed"]).permutation(len(self.source))
        sample, rest = np.sort(order[:SAMPLE_IMAGES]), np.sort(order[SAMPLE_IMAGES:])
        started = time.monotonic()
        found = join(self.model.features(self.source.subset(sample)))
        minutes = dist.broadcast_object((time.monotonic() - started) / 60 * len(order) / len(sample))
        draft.choose("teacher_cache", *_caching_pays(len(order), minutes, draft["budget_minutes"]))

        mean_d, axes_dk = dist.on_master(lambda: main_axes(found["features"], draft["proj_dim"]))
        fitted = DistillTargets(mean_d, axes_dk, mean_d.new_zeros(0, draft["proj_dim"]))
        if not draft["teacher_cache"]:
            return fitted
        log.info(f"The teacher reads each image once, which takes about {minutes:.1f} minutes.")
        targets_nk = self.targets(fitted, rest)
        targets_nk[sample[found["indices"].numpy()]] = fitted.to_targets(found["features"])
        return fitted._replace(cached_targets=targets_nk)

    def targets(self, fitted: DistillTargets, indices: np.ndarray) -> Tensor:
        """A row for every training image. It stays zero for one that is unreadable or not among `indices`."""

        def to_targets(features_bd: Tensor) -> Results:
            if features_bd.shape[1] != len(fitted.teacher_mean):
                raise UserError(f"{self.name} is no longer the teacher with which this run began. Restore it.")
            return {"targets": fitted.to_targets(features_bd.cpu())}

        targets_nk = fitted.teacher_axes.new_zeros(len(self.source), fitted.teacher_axes.shape[1])
        if len(indices):
            for found in self.model.features(self.source.subset(indices), to_targets):
                targets_nk[indices[found["indices"].numpy()]] = found["targets"]
        return targets_nk

    def beside_student(self, student: InputSettings) -> nn.Module:
        """A network that takes the student's input."""
        if student.channels != self.inputs.channels:
            raise UserError(
                f"The teacher takes {self.inputs.channels} channels and the student {student.channels}, so they "
                "cannot see the same views. Add --teacher_cache true."
            )
        return nn.Sequential(Adapter(student, self.inputs), self.network)


def numbered(source: Source) -> Source:
    """The same images, each labelled with its row among the cached targets."""
    return dataclasses.replace(source, labels=np.arange(len(source)))


def main_axes(features_nd: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The mean, and the map to the first principal components of the standardised features.

    A linear classifier standardises them too, so this keeps what it would use. Axes beyond the rank are zero.
    """
    if len(features_nd) < 2 or not features_nd.isfinite().all() or not features_nd.std(0).any():
        raise UserError("The teacher does not tell these images apart. Look at them with check, or change --teacher.")
    mean_d = features_nd.mean(0)
    scale_d = features_nd.std(0) + 1e-3 * features_nd.std(0).mean()
    axes_kd, strengths_k = principal_axes((features_nd - mean_d) / scale_d, count)
    spread = (strengths_k.square().sum() / (len(features_nd) * count)).sqrt()
    return mean_d, nn.functional.pad(axes_kd.T / scale_d[:, None] / spread, (0, count - len(axes_kd)))


def _caching_pays(images: int, pass_minutes: float, budget_minutes: float | None) -> tuple[bool, str]:
    if dist.get_device().type == "cuda":
        return False, "a GPU can afford a teacher that sees every view"
    if images > MOST_CACHED_IMAGES:
        return False, "the targets of so many images would swell the checkpoint"
    if budget_minutes and pass_minutes > 0.75 * budget_minutes:
        return False, f"reading every image once would take the teacher {pass_minutes:.0f} minutes"
    return True, "on a CPU, a teacher at every step would take most of the time"
