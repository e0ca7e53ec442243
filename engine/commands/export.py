"""`export`: writes the encoder for another library, opens the result there, and keeps it only if the features agree."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.schema import Config, need
from diptych.engine.export import TARGETS
from diptych.engine.export.base import Model
from diptych.engine.weights import Weights, apply_settings, load_backbone, read_weights
from diptych.engine.weights.files import belongs_to_run
from diptych.models.backbones.encoders import get_encoder
from diptych.models.backbones.names import plain_name
from diptych.models.weights.folding import plain_state_dict

log = logging.getLogger("diptych")

TOLERANCE = 1e-3  # rounding gives about 1e-6, folded GroupNorm about 1e-4, a misplaced layer about 1
DEFAULT_SIZE = (224, 224)


def run(config: Config) -> None:
    dist.on_master(lambda: export(config))


def export(config: Config) -> None:
    if not (config.init_weight and config.format and config.out):
        raise UserError(f"export needs --init_weight, --out and --format ({', '.join(TARGETS)}).")
    target, out = TARGETS[config.format], Path(config.out).expanduser().resolve()
    weights = read_weights(config.init_weight)
    config = config.replace(**apply_settings(vars(config), weights))
    _check_destination(out, Path(need(config.init_weight).removeprefix("ws:")).expanduser().resolve(), target.IS_FOLDER)
    trained, model = _build(config, weights)
    if reason := target.obstacle(model):
        able = [name for name, other in TARGETS.items() if not other.obstacle(model)]
        raise UserError(f"{config.format} cannot hold {model.name}: {reason}. Use --format {' or '.join(able)}.")

    images_bchw = torch.randn(3, model.channels, *model.size, generator=torch.Generator().manual_seed(0))
    try:
        # Staged on the destination's file system, so that the last step is a rename.
        nearest = next(folder for folder in out.parents if folder.exists())
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".export-") as staging, torch.no_grad():
            expected = [trained(images_bchw)]
            if not expected[0].isfinite().all():
                raise UserError(f"{weights.origin} gives features that are not finite, so nothing was exported.")
            if model.head is not None and target.KEEPS_HEAD:
                expected.append(model.head(expected[0]))
            staged = Path(staging, "export")
            target.write(model, staged)
            error = max(map(_relative_error, target.outputs(model, staged, images_bchw), expected))
            if not error <= TOLERANCE:
                raise UserError(
                    f"The {config.format} export of {model.name} differs from the encoder by {error:.1e}, "
                    "so it was not kept. Try another --format."
                )
            _move(staged, out)
    except OSError as problem:
        raise UserError(f"Cannot write {out}: {problem.strerror or problem}. Choose another --out.") from problem
    log.info(f"Wrote {out}. Its outputs differ from the encoder's by {error:.1e}, relative.")
    log.info(f"Input: {model.preprocessing()}")
    log.info(f"To load it:\n\n{target.usage(model, out)}\n")


def _build(config: Config, weights: Weights) -> tuple[nn.Module, Model]:
    """The encoder as it was trained, to check against, and its plain twin, to export."""
    if config.model is None:
        raise UserError("Random weights have no architecture. Name one with --model.")
    channels, stem, size = config.channels or 3, config.stem or "standard", config.input_size or DEFAULT_SIZE
    options: dict[str, Any] = {"channels": channels, "stem": stem, "input_size": size}
    torch.manual_seed(config.seed or 0)
    trained = get_encoder(config.model, **options).eval()
    load_backbone(trained, weights)
    plain = get_encoder(plain_name(config.model), **options).eval()
    plain.load_state_dict(plain_state_dict(trained))
    head = None
    if weights.head:
        classes, width = weights.head["weight"].shape
        head = nn.Linear(width, classes)
        head.load_state_dict(weights.head)
    return trained, Model(
        name=plain_name(config.model),
        encoder=plain.to(memory_format=torch.contiguous_format),
        head=head,
        classes=weights.classes or [],
        stem=stem,
        channels=channels,
        size=size,
        mean=_per_channel(config.mean, channels, 0.0),
        std=_per_channel(config.std, channels, 1.0),
        pixel_range=config.pixel_range,
        method=weights.method,
    )


def _per_channel(values: tuple[float, ...] | None, channels: int, default: float) -> list[float]:
    values = values or (default,)
    if len(values) not in (1, channels):
        raise UserError(f"--mean and --std need one value, or one for each of the {channels} channels.")
    return list(values) * (channels // len(values))


def _check_destination(out: Path, source: Path, is_folder: bool) -> None:
    """An export may replace an earlier one, but never its own source, a run's files or someone's folder."""
    if belongs_to_run(out) or source in (out, out / "model.safetensors") or out == source / "model.safetensors":
        raise UserError(f"--out {out} would overwrite a run's file, or the weights being read. Choose another.")
    if out.exists() and out.is_dir() != is_folder:
        have, want = ("a file", "a folder") if is_folder else ("a folder", "a file")
        raise UserError(f"--out {out} is {have}, and this format is {want}. Choose another.")
    if out.is_dir() and any(out.iterdir()) and not _is_our_folder(out):
        raise UserError(f"--out {out} is not empty, and is no earlier export. Choose a new folder.")


def _is_our_folder(folder: Path) -> bool:
    try:
        return "diptych" in json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not actual.isfinite().all():
        return float("inf")
    return float((actual.double() - expected).norm() / expected.double().norm().clamp_min(1e-30))


def _move(staged: Path, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.is_dir():
        for file in list(staged.iterdir()):
            file.replace(out / file.name)
    else:
        staged.replace(out)
