"""`export`: writes the encoder for another library, opens the result there, and keeps it only if the features agree."""

import logging
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import Asked
from diptych.engine.evaluation.frozen import build_backbone, build_joined, resolve_frozen
from diptych.engine.export import TARGETS
from diptych.engine.export.base import Model
from diptych.engine.outputs import Output
from diptych.engine.results import Export
from diptych.engine.weights import Weights, read_weights, single_network
from diptych.engine.weights.base import SETTINGS, Joined
from diptych.models.backbones.encoders import get_encoder
from diptych.models.backbones.features import with_features
from diptych.models.backbones.names import plain_name
from diptych.models.weights.folding import plain_state_dict

log = logging.getLogger("diptych")

TOLERANCE = 1e-3  # rounding gives about 1e-6, folded GroupNorm about 1e-4, a misplaced layer about 1


def outputs(asked: Asked) -> list[Output]:
    target = TARGETS[asked["format"]]
    out = Path(asked["out"])
    if not target.FOLDER_FILES:
        return [Output(out, _is_an_export)]
    files = [Output(out / name, lambda path: target.is_own(path.parent)) for name in target.FOLDER_FILES]
    return [Output(out, lambda folder: not any(folder.iterdir()) or target.is_own(folder), is_folder=True), *files]


def run(asked: Asked) -> Export:
    return dist.on_master(lambda: _export(asked))


def _is_an_export(path: Path) -> bool:
    return any(target.is_own(path) for target in TARGETS.values() if not target.FOLDER_FILES)


def _export(asked: Asked) -> Export:
    target = TARGETS[asked["format"]]
    out = Path(asked["out"]).resolve()
    weights = read_weights(asked["init_weight"])
    if not target.JOINS_FEATURES or any(name in asked for name in SETTINGS):
        weights = single_network(weights, "only --format onnx, with no flag about the model, holds them all")
    trained, model = _build_joined(weights.joined) if weights.joined else _build(asked, weights, target.JOINS_FEATURES)
    if reason := target.obstacle(model):
        able = [name for name, other in TARGETS.items() if not other.obstacle(model)]
        raise UserError(f"{asked['format']} cannot hold {model.name}: {reason}. Use --format {' or '.join(able)}.")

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
                    f"The {asked['format']} export of {model.name} differs from the encoder by {error:.1e}, "
                    "so it was not kept. Try another --format."
                )
            _move(staged, out)
    except OSError as problem:
        raise UserError(f"Cannot write {out}: {problem.strerror or problem}. Choose another --out.") from problem
    log.info(f"Wrote {out}. Its outputs differ from the encoder's by {error:.1e}, relative.")
    log.info(f"Input: {model.preprocessing()}")
    usage = target.usage(model, out)
    log.info(f"To load it:\n\n{usage}\n")
    return Export(out, error, usage)


def _build(asked: Asked, weights: Weights, joins_features: bool) -> tuple[nn.Module, Model]:
    """The encoder as it was trained, to check against, and its plain twin, to export."""
    if weights.backbone is None and "model" not in asked:
        raise UserError("Random weights have no architecture. Name one with --model.")
    backbone, inputs = resolve_frozen(asked, weights, source=None)
    features = backbone.features
    if features != "last" and not joins_features:
        if weights.head:
            raise UserError(f"This classifier reads several layers, which {asked['format']} cannot. Use --format onnx.")
        log.warning(f"{asked['format']} gives the last layer's features alone. --format onnx keeps --features layers.")
        features = "last"
    trained = build_backbone(backbone, inputs, weights, asked.or_default("seed"))
    name = plain_name(backbone.model)
    plain = get_encoder(name, channels=inputs.channels, stem=backbone.stem, input_size=inputs.input_size).eval()
    plain.load_state_dict(plain_state_dict(trained))
    head = None
    if weights.head:
        classes, width = weights.head["weight"].shape
        head = nn.Linear(width, classes)
        head.load_state_dict(weights.head)
    return with_features(trained, features), Model(
        name=name,
        encoder=plain.to(memory_format=torch.contiguous_format),
        features=features,
        head=head,
        classes=weights.classes or [],
        stem=backbone.stem,
        channels=inputs.channels,
        size=inputs.input_size,
        mean=list(inputs.mean),
        std=list(inputs.std),
        pixel_range=inputs.pixel_range,
        method=weights.method,
    )


def _build_joined(joined: Joined) -> tuple[nn.Module, Model]:
    inputs = joined.inputs
    return build_joined(joined, torch.float32), Model(
        name=" + ".join(part.weights.settings["model"] for part in joined.parts),
        encoder=build_joined(joined, torch.float32, for_export=True),
        head=None,
        classes=[],
        stem="standard",
        channels=inputs.channels,
        size=inputs.input_size,
        mean=list(inputs.mean),
        std=list(inputs.std),
        pixel_range=inputs.pixel_range,
        method=None,
    )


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
