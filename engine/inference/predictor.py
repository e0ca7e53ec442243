"""The one loop that runs a network over images: for every command that does not train, and for scores in training."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import ComputeSettings, InputSettings
from diptych.data.loader import Batch, make_loader
from diptych.data.pixels import PixelFormat
from diptych.data.progress import progress_bar
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.data.views.maker import EvalTransform, normalize
from diptych.engine.store.feature_cache import FeatureCache, key_of
from diptych.models.backbones.joined import Adapter
from diptych.models.layers.norms import calibrate
from diptych.utils import hardware
from diptych.utils.memory import peak_memory_mb
from diptych.utils.modes import evaluating

log = logging.getLogger("diptych")

Results = dict[str, Tensor]
Step = Callable[[Tensor], Results]  # from a network's outputs to what a command keeps, one row an image

CALIBRATION_IMAGES, CALIBRATION_BATCH = 256, 64
NAMED_SKIPPED = 10


def keep_features(features_bd: Tensor) -> Results:
    return {"features": features_bd}


def join(batches: Iterable[Results]) -> Results:
    parts = list(batches)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class Predictor:
    """Feeds images to a network on all ranks, and gives every rank the results for each readable image, in order."""

    def __init__(
        self,
        inputs: InputSettings,
        compute: ComputeSettings,
        batch_size: int | None = None,
        *,
        device: torch.device | None = None,
        quick_decoding: bool = False,
        network: nn.Module | None = None,
    ) -> None:
        """`network` may enlarge the images, and then gets fewer at once."""
        self.device = device or dist.get_device()
        self.inputs = inputs
        self.pixel_format = PixelFormat(inputs.channels, inputs.pixel_range)
        self.size = inputs.input_size
        self.transform = EvalTransform.from_settings(inputs, quick_decoding)
        self.precision = hardware.pick_precision(compute.precision, self.device)
        self.dtype = hardware.weight_dtype(self.precision)
        workers = compute.dataloader_workers
        self.workers = hardware.fit_workers(self.device) if workers is None else workers
        # A CPU is fastest while the activations fit its cache; a GPU wants as much at once as is safe.
        pixels, most = (2**22, 1024) if self.device.type == "cuda" else (2**19, 256)
        adapters = [module for module in (() if network is None else network.modules()) if isinstance(module, Adapter)]
        image_pixels = max(map(math.prod, [self.size, *(adapter.size for adapter in adapters)]))
        self.batch_size = batch_size or min(max(pixels // image_pixels, 1), most) * dist.get_world_size()
        self.skipped: dict[str, str] = {}
        self.samples = 0
        self.computed = 0  # of this rank's images, those whose features were not in the cache
        self.started = time.perf_counter()

    def forward(self, network: nn.Module, images_bhwc: Tensor) -> Tensor:
        """The outputs for one batch of prepared images, on the device. Not collective."""
        with torch.inference_mode(), hardware.autocast(self.precision, self.device):
            return network(self.normalized(images_bhwc)).to(self.dtype)

    def batches(self, source: Source) -> Iterator[Batch]:
        """This rank's share of one pass. Unreadable images are left out, and noted in `skipped`."""
        workers = min(self.workers, len(source) // self.batch_size)
        loader = make_loader(
            source, self.pixel_format, self.transform, batch_size=self.batch_size, train=False, workers=workers
        )
        skipped = []
        with contextlib.closing(loader), progress_bar("Running the network", len(source)) as progress:
            for batch in loader:
                skipped += batch.skipped
                yield batch
                progress.update(min(self.batch_size, len(source) - progress.n))
        self.skipped.update(sorted(pair for part in dist.gather_object(skipped) for pair in part))

    def run(
        self,
        network: nn.Module,
        batches: Iterable[Batch],
        step: Step = keep_features,
        cache: FeatureCache | None = None,
    ) -> Iterator[Results]:
        """Batch by batch, on the CPU: what `step` makes of the outputs, with the images' `labels` and `indices`."""
        forward = _CachedForward(self, cache) if cache else self.forward
        with evaluating(network):
            for batch in batches:
                images_bhwc, count = batch.views[0], len(batch.indices)
                if not count:  # not every network takes an empty batch, and the results still need their shapes
                    images_bhwc = images_bhwc.new_zeros(1, *images_bhwc.shape[1:])
                with torch.inference_mode():
                    results = {name: rows[:count].cpu() for name, rows in step(forward(network, images_bhwc)).items()}
                results = dist.gather_for_metrics(results | {"labels": batch.labels, "indices": batch.indices})
                self.samples += len(results["indices"])
                yield results

    def collect(self, network: nn.Module, batches: Iterable[Batch], step: Step = keep_features) -> Results:
        return join(self.run(network, batches, step))

    def checked_run(
        self, network: nn.Module, source: Source, step: Step = keep_features, cache: FeatureCache | None = None
    ) -> Iterator[Results]:
        """One pass over `source` that refuses to give a result made of nothing, or of NaN."""

        def checked(outputs_bd: Tensor) -> Results:
            return step(outputs_bd) | {"finite": outputs_bd.isfinite().all(1)}

        count = 0
        for results in self.run(network, self.batches(source), checked, cache):
            if not (finite_b := results.pop("finite")).all():
                raise not_finite(source.name(int(results["indices"][~finite_b][0])))
            count += len(finite_b)
            yield results
        if not count:
            raise none_readable(source)

    def set_statistics(self, encoder: nn.Module, source: Source, seed: int, count: int = CALIBRATION_IMAGES) -> None:
        """Give untrained weights BatchNorm statistics from a seeded sample, the same whatever the ranks."""
        sample = source.subset(np.random.default_rng(seed).choice(len(source), min(count, len(source)), replace=False))
        images = [dist.gather_for_metrics(_as_float(batch.views[0])) for batch in self.batches(sample)]
        if len(images_nhwc := torch.cat(images)):
            parts = images_nhwc.tensor_split(max(1, len(images_nhwc) // CALIBRATION_BATCH))
            with hardware.autocast(self.precision, self.device):
                calibrate(encoder, map(self.normalized, parts))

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
            "peak_memory_mb": max(dist.gather_object(peak_memory_mb(self.device))),
        }
        metrics = {f"{prefix}_{name}": value for name, value in {**scores, **costs}.items()}
        log_skipped(self.skipped)
        shown = (name for name in metrics if not name.endswith(("_low", "_high")))  # the commands say those in words
        log.info(printable(", ".join(f"{name} {round(metrics[name], 2)}" for name in shown)))
        return metrics

    def normalized(self, images_bhwc: Tensor) -> Tensor:
        images_bchw = normalize(dist.send_to(images_bhwc, self.device), self.inputs.mean, self.inputs.std, self.dtype)
        return images_bchw.contiguous() if self.device.type == "mps" else images_bchw  # see hardware.memory_format


class _CachedForward:
    """`Predictor.forward`, for just the images whose features the cache lacks.

    Code and libraries are not in the cache's key. So the first image that is found there is computed again, and a
    cache that disagrees is discarded.
    """

    def __init__(self, predictor: Predictor, cache: FeatureCache) -> None:
        self.predictor = predictor
        self.cache = cache
        self.is_checked = False

    def __call__(self, network: nn.Module, images_bhwc: Tensor) -> Tensor:
        predictor = self.predictor
        keys = [key_of(image_hwc) for image_hwc in images_bhwc.numpy()]
        values = {row: value for row, key in enumerate(keys) if (value := self.cache.get(key))}
        found = {row: torch.frombuffer(bytearray(value), dtype=predictor.dtype) for row, value in values.items()}
        if found and not self.is_checked:
            row, stored_d = next(iter(found.items()))
            self.is_checked = True
            if not self._agree(predictor.forward(network, images_bhwc[row, None])[0].cpu(), stored_d):
                self.cache.discard()
                found = {}
        if missing := [row for row in range(len(keys)) if row not in found]:
            features_bd = predictor.forward(network, images_bhwc[missing] if found else images_bhwc).cpu()
            self.cache.put([(keys[row], features_d.numpy().tobytes()) for row, features_d in zip(missing, features_bd)])
            found |= dict(zip(missing, features_bd))
            predictor.computed += len(missing)
        return torch.stack([found[row] for row in range(len(keys))]).to(predictor.device)

    def _agree(self, fresh_d: Tensor, stored_d: Tensor) -> bool:
        """A batch of another size rounds otherwise, most of all in half precision."""
        tolerance = 0.05 if self.predictor.precision in ("bf16", "fp16") else 1e-3
        return fresh_d.shape == stored_d.shape and bool((fresh_d - stored_d).norm() <= tolerance * stored_d.norm())


def log_skipped(skipped: Mapping[str, str]) -> None:
    for name, reason in list(skipped.items())[:NAMED_SKIPPED]:
        log.warning(printable(f"Skipped {name}: {reason}"))
    if len(skipped) > NAMED_SKIPPED:
        log.warning(f"Skipped {len(skipped):,} unreadable images in all. The check command lists them.")


def not_finite(image_name: str) -> UserError:
    return UserError(
        f"The model gives NaN or infinity for {printable(image_name)}. The weights or --mean and --std are at fault, "
        "unless you gave a --precision below fp32."
    )


def none_readable(source: Source) -> UserError:
    return UserError(f"None of {len(source):,} images is readable. The check command gives the reasons.")


def _as_float(images_bhwc: Tensor) -> Tensor:
    """A set that mixes depths gives batches of either type, and they must be joined on one scale."""
    return images_bhwc / 255 if images_bhwc.dtype == torch.uint8 else images_bhwc
