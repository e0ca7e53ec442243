"""DINO: every view of an image predicts the prototypes that a moving-average teacher gives to its large views.

iBOT and KoLeo, which DINOv2 added, are options.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.models.backbones.features import feature_maps
from diptych.models.heads import PrototypeHead
from diptych.models.losses import cosines, dino_loss, koleo_loss, soft_cross_entropy
from diptych.models.methods.base import Choices, Encodings, Inputs, Metrics, RunSize
from diptych.models.methods.joint import MULTI_CROP, MomentumMethod, MomentumSettings, encode_views
from diptych.models.methods.patches import own_rows, require_plain_vit, shuffled_with_rectangles_first

CENTRE_MOMENTUM = 0.9
TEACHER_WARMUP = 0.3  # the share of the run in which the teacher's temperature rises
LEAST_MASKED, MOST_MASKED = 0.1, 0.5  # of the patches of a view that iBOT masks


@dataclass(frozen=True)
class DINOSettings(MomentumSettings):
    prototypes: int
    teacher_temperature: float
    teacher_temperature_end: float
    freeze_prototypes: float
    ibot: float
    koleo: float
    large_views: int
    input_size: tuple[int, int]


class DINO(MomentumMethod):
    """The teacher is the key network. Where there are no large views, it sees the first two small ones."""

    settings_class = DINOSettings
    view_defaults = MULTI_CROP
    resnet18_recipe = "dino_resnet18"
    continuing_defaults: ClassVar = {"koleo": 0.1}
    centre: Tensor  # the teacher's mean logits: a row for images, and one for patches
    progress: Tensor  # of the run, from 0 to 1

    def __init__(self, encoder: nn.Module, settings: DINOSettings) -> None:
        super().__init__(encoder, settings)
        self.settings = settings
        self.teacher_views = settings.large_views or 2
        self.masked_views = max(1, settings.large_views // 2) if settings.ibot else 0
        self.register_buffer("centre", torch.zeros(2, settings.prototypes))
        self.register_buffer("progress", torch.zeros(()))
        self.logit_sums = torch.zeros(2, settings.prototypes + 1)  # this step's, each followed by its count
        if settings.ibot:
            self.grid = require_plain_vit(encoder, settings.input_size, "--ibot")
            if not settings.large_views:
                raise UserError("--ibot masks the large views, and this run has none. Add --large_views 2.")
            self.mask_token = nn.Parameter(torch.zeros(self.encoder.embed_dim))

    def build_projector(self, settings: Any) -> nn.Module:
        return PrototypeHead(self.build_mlp(settings, nn.GELU), settings.prototypes)

    @classmethod
    def resolve(cls, run: RunSize) -> Choices:
        prototypes = min(65536, max(256, 2 ** int(math.log2(max(1, run.images / 4)))))
        first_epoch = round(min(0.1, run.images / run.batch / run.steps), 4)
        return super().resolve(run) | {
            "prototypes": (prototypes, "one for every four to eight images, within 256 to 65,536"),
            "proj_dim": (256, ""),
            "proj_hidden": (min(2048, max(512, prototypes // 2)), "the head grows with them, from 512 to 2,048"),
            "freeze_prototypes": (first_epoch, "the first epoch, and at most a tenth of the run"),
        }

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        """For iBOT, each masked view gets a fixed number of slots: a patch's number, and its weight in the loss.

        Slots that a mask does not need have weight 0. So no shape depends on the masks.
        """
        if not self.masked_views:
            return Inputs(views)
        patches = math.prod(self.grid)
        slots = max(1, int(MOST_MASKED * patches))
        seeds_bv = own_rows(rng.integers(2**32, size=(dist.get_world_size() * len(labels), self.masked_views)))
        numbers_bvs = np.zeros((*seeds_bv.shape, slots), np.int64)
        weights_bvs = np.zeros((*seeds_bv.shape, slots))
        for place, seed in np.ndenumerate(seeds_bv):
            view_rng = np.random.default_rng(seed)
            count = max(1, int(view_rng.uniform(LEAST_MASKED, MOST_MASKED) * patches))
            numbers_bvs[place] = shuffled_with_rectangles_first(self.grid, count, view_rng)[:slots]
            weights_bvs[place][:count] = 1 / count
        numbers = dist.send_to(torch.from_numpy(numbers_bvs), views[0].device)
        weights = dist.send_to(torch.from_numpy(weights_bvs).to(views[0].dtype), views[0].device)
        return Inputs([*views, numbers, weights])

    def encode(self, tensors: list[Tensor]) -> Encodings:
        """The teacher's logits are `t0`, `t1`, …; the student's are `s0`, …, made from its features `f0`, …."""
        views = dict(enumerate(tensors[:-2] if self.masked_views else tensors))
        encodings: Encodings = {}
        for view in range(self.masked_views):
            encodings |= self._encode_masked(view, views.pop(view), tensors[-2][:, view], tensors[-1][:, view])
        with torch.no_grad():
            encodings |= encode_views("t", self.key, {i: views[i] for i in views if i < self.teacher_views})
        features = encode_views("f", self.encoder, views)
        return encodings | features | encode_views("s", self._student_logits, {i: features[f"f{i}"] for i in views})

    def _student_logits(self, features_bd: Tensor) -> Tensor:
        return self.projector(features_bd, prototypes_learn=self.progress >= self.settings.freeze_prototypes)

    def _encode_masked(self, view: int, images_bchw: Tensor, numbers_bs: Tensor, weights_bs: Tensor) -> Encodings:
        def logits_of_slots(head: Any, maps: list[Tensor]) -> Tensor:
            tokens_bsd = maps[-1].flatten(2).mT.take_along_dim(numbers_bs[..., None], dim=1)
            by_slot = tokens_bsd.transpose(0, 1).flatten(0, 1)  # so that a BatchNorm group holds different images
            return head(by_slot).unflatten(0, (-1, len(images_bchw))).transpose(0, 1)

        with torch.no_grad():
            teacher_bd, maps = feature_maps(self.key_encoder, images_bchw)
            encodings = {f"t{view}": self.key_projector(teacher_bd)}
            encodings[f"teacher_patches{view}"] = logits_of_slots(self.key_projector, maps)
        masked_bn = numbers_bs.new_zeros(len(numbers_bs), math.prod(self.grid), dtype=torch.bool)
        with self._masking(masked_bn.scatter(1, numbers_bs, weights_bs > 0)):
            student_bd, maps = feature_maps(self.encoder, images_bchw)
        return encodings | {
            f"f{view}": student_bd,
            f"s{view}": self._student_logits(student_bd),
            f"student_patches{view}": logits_of_slots(self._student_logits, maps),
        }

    @contextlib.contextmanager
    def _masking(self, masked_bn: Tensor) -> Iterator[None]:
        """Within this, the student sees the mask token in place of these patches. Positions are added afterwards."""

        def replace(module: nn.Module, inputs: Any, patches: Tensor) -> Tensor:
            return torch.where(masked_bn.view(*patches.shape[:-1], 1), self.mask_token.to(patches.dtype), patches)

        with self.encoder.patch_embed.register_forward_hook(replace):
            yield

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        view_count = len(inputs.tensors) - 2 * bool(self.masked_views)
        teachers = [encodings[f"t{i}"].detach() for i in range(self.teacher_views)]
        students = [encodings[f"s{i}"] for i in range(view_count)]
        targets = [self._targets(logits_bk, self.centre[0]) for logits_bk in teachers]
        self.logit_sums = self.centre.new_zeros(self.logit_sums.shape)
        self._count_for_centre(0, torch.cat(teachers), torch.ones_like(teachers[0][:, 0]).repeat(len(teachers)))

        loss = dino_loss(targets, students, self.temperature)
        metrics: Metrics = {"dino_loss": loss.detach(), **cosines(encodings["f0"], encodings["f1"])}
        metrics["teacher_entropy"] = torch.special.entr(targets[0]).sum(1).mean()
        if self.settings.ibot:
            ibot = self._ibot_loss(encodings, inputs.tensors[-1])
            loss = loss + self.settings.ibot * ibot
            metrics["ibot_loss"] = ibot.detach()
        if self.settings.koleo:
            koleo = torch.stack([koleo_loss(encodings[f"f{i}"]) for i in range(self.teacher_views)]).sum()
            loss = loss + self.settings.koleo * koleo
            metrics["koleo_loss"] = koleo.detach()
        extras = (loss - metrics["dino_loss"]).detach()  # guessing concerns the first term alone
        return loss, metrics | {"chance_loss": math.log(self.settings.prototypes) + extras}

    def _ibot_loss(self, encodings: Encodings, weights_bvs: Tensor) -> Tensor:
        teacher_bvsk, student_bvsk = (
            torch.stack([encodings[f"{side}_patches{view}"] for view in range(self.masked_views)], dim=1)
            for side in ("teacher", "student")
        )
        teacher_bvsk = teacher_bvsk.detach()
        self._count_for_centre(1, teacher_bvsk.flatten(0, 2), (weights_bvs > 0).flatten().to(teacher_bvsk.dtype))
        losses_bvs = soft_cross_entropy(self._targets(teacher_bvsk, self.centre[1]), student_bvsk / self.temperature)
        return (losses_bvs * weights_bvs).sum() / (len(weights_bvs) * self.teacher_views)

    def _targets(self, logits: Tensor, centre_k: Tensor) -> Tensor:
        """Centring keeps one prototype from winning, and the low temperature keeps all from being alike."""
        start, end = self.settings.teacher_temperature, self.settings.teacher_temperature_end
        temperature = start + (end - start) * (self.progress / TEACHER_WARMUP).clamp(max=1)
        return F.softmax((logits - centre_k) / temperature, dim=-1)

    def _count_for_centre(self, row: int, logits_nk: Tensor, counted_n: Tensor) -> None:
        self.logit_sums[row] = torch.cat([counted_n @ logits_nk, counted_n.sum()[None]])

    def after_step(self, progress: float, ok: Tensor) -> None:
        super().after_step(progress, ok)
        totals = dist.allreduce(self.logit_sums)
        means = totals[:, :-1] / totals[:, -1:].clamp(min=1)
        self.centre.copy_(torch.where(ok, self.centre.lerp(means, 1 - CENTRE_MOMENTUM), self.centre))
        self.progress.copy_(torch.where(ok, progress, self.progress))
