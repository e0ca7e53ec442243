"""`export`: writes the encoder for another library, opens the result there, and keeps it only if the features agree."""

import dataclasses
import logging
import tempfile
from pathlib import Path

import torch
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import BackboneSettings, InputSettings
from diptych.configs.settings import UserFlags
from diptych.engine.export import TARGETS, checking, to_onnx
from diptych.engine.export.base import Model, Target
from diptych.engine.inference.building import (
    build_backbone,
    build_joined,
    refuse_other_features,
    resolve_frozen,
    suited_to_flags,
)
from diptych.engine.inference.encoder import Encoder
from diptych.engine.results import Export
from diptych.engine.store.outputs import Output
from diptych.engine.store.weights import Weights, read_weights, single_network
from diptych.engine.tasks.masks.saved import from_extras, is_segmenter, with_decoder
from diptych.models.backbones.encoders import get_encoder
from diptych.models.backbones.features import with_features
from diptych.models.backbones.names import plain_name
from diptych.models.weights.folding import plain_state_dict

log = logging.getLogger("diptych")


def outputs(asked: UserFlags) -> list[Output]:
    target = TARGETS[asked["format"]]
    out = Path(asked["out"])
    if not target.FOLDER_FILES:
        return [Output(out, _is_an_export)]
    files = [Output(out / name, lambda path: target.is_own(path.parent)) for name in target.FOLDER_FILES]
    return [Output(out, lambda folder: not any(folder.iterdir()) or target.is_own(folder), is_folder=True), *files]


def run(asked: UserFlags) -> Export:
    return dist.on_master(lambda: _export(asked))


def _is_an_export(path: Path) -> bool:
    return any(target.is_own(path) for target in TARGETS.values() if not target.FOLDER_FILES)


def _export(asked: UserFlags) -> Export:
    target = TARGETS[asked["format"]]
    out = Path(asked["out"]).resolve()
    if asked.get("with_preprocessing") and target is not to_onnx:
        raise UserError("Only --format onnx can hold --with_preprocessing. The others print a function that does it.")
    trained, model = _build(asked, target)
    if reason := target.obstacle(model):
        able = [name for name, other in TARGETS.items() if not other.obstacle(model)]
        raise UserError(f"{asked['format']} cannot hold {model.name}: {reason}. Use --format {' or '.join(able)}.")

    try:
        # Staged on the destination's file system, so that the last step is a rename.
        nearest = next(folder for folder in out.parents if folder.exists())
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".export-") as staging, torch.no_grad():
            if not trained(torch.ones(1, model.channels, *model.size)).isfinite().all():
                raise UserError(f"{asked['init_weight']} gives features that are not finite, so nothing was exported.")
            staged = Path(staging, "export")
            target.write(model, staged)
            error = checking.error_from_numbers(target, model, staged, trained)
            file_error = checking.error_from_files(target, model, staged, trained)
            if not (error <= checking.TOLERANCE and file_error <= checking.tolerance_for_files(model)):
                raise UserError(
                    f"The {asked['format']} export of {model.name} differs from the encoder by "
                    f"{max(error, file_error):.1e}, so it was not kept. Try another --format."
                )
            _move(staged, out)
    except OSError as problem:
        raise UserError(f"Cannot write {out}: {problem.strerror or problem}. Choose another --out.") from problem
    log.info(f"Wrote {out}. From image files, its outputs differ from Diptych's by {file_error:.1e}, relative.")
    if not model.with_preprocessing:
        log.info(f"Input: {model.preprocessing()}")
    elif model.pixel_range:
        log.warning("The graph takes bytes. Scale deeper images from {:g}-{:g} to 0-255.".format(*model.pixel_range))
    usage = target.usage(model, out)
    log.info(f"To load it:\n\n{usage}\n")
    return Export(out, file_error if model.with_preprocessing else error, usage)


def _build(asked: UserFlags, target: Target) -> tuple[Encoder, Model]:
    """The network as it was trained, to check against, and its plain twin, to export."""
    weights = read_weights(asked["init_weight"])
    if weights.head:
        refuse_other_features(weights, asked)
    if not target.JOINS_FEATURES:
        if (
            weights.head
            and (weights.joined or weights.settings.get("features") == "layers")
            and not is_segmenter(weights)
        ):
            raise UserError(f"This classifier reads several layers, which {asked['format']} cannot. Use --format onnx.")
        weights = single_network(weights, "only --format onnx holds them all")
    weights = suited_to_flags(weights, asked)
    if weights.joined:
        inputs = weights.joined.inputs
        trained, plain = (build_joined(weights.joined, torch.float32, for_export) for for_export in (False, True))
        name = " + ".join(part.weights.settings["model"] for part in weights.joined.parts)
        backbone = BackboneSettings(model=name, stem="standard", features="last")
    else:
        backbone, inputs, trained, plain = _build_single(asked, weights, target)
    model = Model(
        name=backbone.model,
        encoder=plain,
        features=backbone.features,
        head=None,
        classes=weights.classes or [],
        stem=backbone.stem,
        channels=inputs.channels,
        size=inputs.input_size,
        mean=list(inputs.mean),
        std=list(inputs.std),
        pixel_range=inputs.pixel_range,
        resize=inputs.resize,
        crop_share=inputs.crop_share,
        method=weights.method,
        with_preprocessing=asked.or_default("with_preprocessing"),
    )
    if is_segmenter(weights) and target is to_onnx:
        trained = with_decoder(trained, weights)
        legend, _ = from_extras(weights.extras)
        model = dataclasses.replace(
            model, decoder=trained.decoder, mask_values=None if legend.is_coloured else legend.codes
        )
    elif weights.head and (is_segmenter(weights) or not target.KEEPS_HEAD):
        log.warning(f"{asked['format']} gets the backbone alone. --format onnx keeps the head.")
        model = dataclasses.replace(model, classes=[])
    elif weights.head:
        head = nn.Linear(*weights.head["weight"].shape[::-1])
        head.load_state_dict(weights.head)
        model = dataclasses.replace(model, head=head)
    return Encoder(trained, inputs), model


def _build_single(
    asked: UserFlags, weights: Weights, target: Target
) -> tuple[BackboneSettings, InputSettings, nn.Module, nn.Module]:
    if weights.backbone is None and "model" not in asked:
        raise UserError("Random weights have no architecture. Name one with --model.")
    backbone, inputs = resolve_frozen(asked, weights, source=None)
    features = "last" if is_segmenter(weights) else backbone.features
    if features != "last" and not target.JOINS_FEATURES:
        log.warning(f"{asked['format']} gives the last layer's features alone. --format onnx keeps --features layers.")
        features = "last"
    trained = build_backbone(backbone, inputs, weights, asked.or_default("seed"))
    name = plain_name(backbone.model)
    plain = get_encoder(name, channels=inputs.channels, stem=backbone.stem, input_size=inputs.input_size).eval()
    plain.load_state_dict(plain_state_dict(trained))
    exported = dataclasses.replace(backbone, model=name, features=features)
    return exported, inputs, with_features(trained, features), plain.to(memory_format=torch.contiguous_format)


def _move(staged: Path, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.is_dir():
        for file in list(staged.iterdir()):
            file.replace(out / file.name)
    else:
        staged.replace(out)
