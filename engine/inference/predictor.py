"""The one loop that runs a model over images: for knn, linear, embed, predict and the scores during training."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.sections import ComputeSettings, InputSettings
from diptych.data.loader import Batch, make_loader
from diptych.data.pixels import PixelFormat
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.data.views.maker import EvalTransform, normalize
from diptych.engine.evaluation.scores import nearest
from diptych.models.layers.norms import calibrate
from diptych.utils import hardware
from diptych.utils.modes import evaluating

log = logging.getLogger("diptych")

Results = dict[str, Tensor]
Step = Callable[[Tensor], Results]  # from a model's outputs to what a command keeps, one row an image

CALIBRATION_IMAGES, CALIBRATION_BATCH = 256, 64
PROGRESS_SECONDS = 30.0


def keep_features(features_bd: Tensor) -> Results:
    return {"features": features_bd}


def join(batches: Iterable[Results]) -> Results:
    parts = list(batches)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class Predictor:
    """Feeds images to a model on all ranks, and gives every rank the results for each readable image once, in order."""

    def __init__(self, inputs: InputSettings, compute: ComputeSettings, batch_size: int | None = None) -> None:
        self.device = dist.get_device()
        self.inputs = inputs
        self.pixel_format = PixelFormat(inputs.channels, inputs.pixel_range)
        self.size = inputs.input_size
        self.transform = EvalTransform.from_settings(inputs)
        self.precision = hardware.pick_precision(compute.precision, self.device)
        self.dtype = hardware.weight_dtype(self.precision)
        workers = compute.dataloader_workers
        self.workers = hardware.fit_workers(self.device) if workers is None else workers
        # A CPU is fastest while the activations fit its cache; a GPU wants as much at once as is safe.
        pixels, most = (2**22, 1024) if self.device.type == "cuda" else (2**19, 256)
        self.batch_size = (
            batch_size or min(max(pixels // (self.size[0] * self.size[1]), 1), most) * dist.get_world_size()
        )
        self.skipped: dict[str, str] = {}
        self.samples = 0
        self.started = time.perf_counter()

    def batches(self, source: Source) -> Iterator[Batch]:
        """This rank's share of one pass. Unreadable images are left out, and noted in `skipped`."""
        workers = min(self.workers, len(source) // self.batch_size)
        loader = make_loader(
            source, self.pixel_format, self.transform, batch_size=self.batch_size, train=False, workers=workers
        )
        skipped, reported = [], time.monotonic()
        with contextlib.closing(loader):
            for number, batch in enumerate(loader):
                skipped += batch.skipped
                yield batch
                if time.monotonic() - reported > PROGRESS_SECONDS:
                    log.info(f"{min((number + 1) * self.batch_size, len(source)):,} of {len(source):,} images")
                    reported = time.monotonic()
        self.skipped.update(sorted(pair for part in dist.gather_object(skipped) for pair in part))

    def run(self, model: nn.Module, batches: Iterable[Batch], step: Step = keep_features) -> Iterator[Results]:
        """Batch by batch, on the CPU: what `step` makes of the outputs, with the images' `labels` and `indices`."""
        with evaluating(model):
            for batch in batches:
                images_bhwc, count = batch.views[0], len(batch.indices)
                if not count:  # not every model takes an empty batch, and the results still need their shapes
                    images_bhwc = images_bhwc.new_zeros(1, *images_bhwc.shape[1:])
                with torch.inference_mode():
                    with hardware.autocast(self.precision, self.device):
                        outputs = model(self.normalized(images_bhwc))
                    results = {name: rows[:count].cpu() for name, rows in step(outputs.to(self.dtype)).items()}
                results = dist.gather_for_metrics(results | {"labels": batch.labels, "indices": batch.indices})
                self.samples += len(results["indices"])
                yield results

    def collect(self, model: nn.Module, batches: Iterable[Batch], step: Step = keep_features) -> Results:
        return join(self.run(model, batches, step))

    def set_statistics(self, encoder: nn.Module, source: Source, seed: int, count: int = CALIBRATION_IMAGES) -> None:
        """Give untrained weights BatchNorm statistics from a seeded sample, the same whatever the ranks."""
        sample = source.subset(np.random.default_rng(seed).choice(len(source), min(count, len(source)), replace=False))
        images = [dist.gather_for_metrics(_as_float(batch.views[0])) for batch in self.batches(sample)]
        if len(images_nhwc := torch.cat(images)):
            parts = images_nhwc.tensor_split(max(1, len(images_nhwc) // CALIBRATION_BATCH))
            with hardware.autocast(self.precision, self.device):
                calibrate(encoder, map(self.normalized, parts))

    def neighbours(self, queries_qd: Tensor, bank: Iterable[Tensor], k: int) -> tuple[Tensor, Tensor]:
        """`nearest`, with the queries shared out among the ranks."""
        mine_qd = queries_qd.tensor_split(dist.get_world_size())[dist.get_rank()]
        similarity_qk, position_qk = nearest(mine_qd.to(self.device), bank, k)
        return dist.gather_for_metrics(similarity_qk), dist.gather_for_metrics(position_qk)

    def release(self, *unneeded: nn.Module) -> None:
        """Make room on the accelerator for what comes after the forward passes."""
        for module in unneeded:
            module.cpu()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def finish(self, prefix: str, scores: Mapping[str, float]) -> dict[str, float]:
        """The scores under their prefix, with what they cost. Also prints them, and the images that were left out."""
        seconds = time.perf_counter() - self.started
        costs = {
            "runtime": seconds,
            "samples_per_second": self.samples / seconds,
            "peak_memory_mb": max(dist.gather_object(hardware.peak_memory_mb(self.device))),
        }
        metrics = {f"{prefix}_{name}": value for name, value in {**scores, **costs}.items()}
        for name, reason in list(self.skipped.items())[:10]:
            log.warning(printable(f"Skipped {name}: {reason}"))
        if len(self.skipped) > 10:
            log.warning(f"Skipped {len(self.skipped):,} unreadable images in all. The check command lists them.")
        log.info(", ".join(f"{name} {round(value, 2)}" for name, value in metrics.items()))
        return metrics

    def normalized(self, images_bhwc: Tensor) -> Tensor:
        return normalize(dist.send_to(images_bhwc, self.device), self.inputs.mean, self.inputs.std, self.dtype)


def _as_float(images_bhwc: Tensor) -> Tensor:
    """A set that mixes depths gives batches of either type, and they must be joined on one scale."""
    return images_bhwc / 255 if images_bhwc.dtype == torch.uint8 else images_bhwc
