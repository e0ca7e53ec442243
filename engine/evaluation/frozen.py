"""What knn, linear, embed and predict share: from --init_weight to a frozen model, and somewhere to put its output."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytz
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.schema import Config, need
from diptych.data.pixels import PixelFormat, measure
from diptych.data.skipped import printable
from diptych.data.sources.opening import open_data
from diptych.data.sources.source import Source
from diptych.engine.commands.report import read_rows
from diptych.engine.evaluation.evaluator import Evaluator, Results, Step, keep_features
from diptych.engine.training.monitor import RawPixels
from diptych.engine.weights import Weights, apply_settings, load_backbone, read_weights
from diptych.engine.weights.files import belongs_to_run
from diptych.models.backbones.encoders import get_encoder, seed_weights
from diptych.models.layers.convolutions import Conv2d
from diptych.utils.files import write_error

log = logging.getLogger("diptych")

PIXELS = Weights("raw pixels")
GLANCE = 16  # images


def open_weights(config: Config) -> Weights:
    if not config.init_weight:
        raise UserError("Name the weights with --init_weight: a run folder, a file, timm:NAME, random or pixels.")
    if config.exp_dir:
        dist.on_master(lambda: writable_folder(need(config.exp_dir)))
    return PIXELS if config.init_weight == "pixels" else dist.together(lambda: read_weights(need(config.init_weight)))


def open_all(config: Config) -> Source:
    if not config.data_path:
        raise UserError("Name the images with --data_path.")
    return open_data(config.data_path, label_column=config.label_column, group_column=config.group_column).all


def load_frozen(config: Config, weights: Weights, source: Source) -> tuple[nn.Module, Evaluator]:
    """The encoder, ready for inference, and the loop that feeds it. What W and the flags leave open is measured."""
    config = _fill_from_data(config.replace(**apply_settings(vars(config), weights)), source)
    evaluator = Evaluator(config, PixelFormat(need(config.channels), config.pixel_range), config.bs)
    height, width = evaluator.size
    log.info(f"{'Raw pixels' if weights is PIXELS else config.model} at {height}x{width}, in {evaluator.precision}.")
    if weights is PIXELS:
        return RawPixels(), evaluator
    seed_weights(config.seed)
    encoder = get_encoder(
        need(config.model), channels=need(config.channels), stem=need(config.stem), input_size=config.input_size
    )
    encoder.to(evaluator.dtype).eval().requires_grad_(False)
    load_backbone(encoder, weights)
    for layer in encoder.modules():
        if isinstance(layer, Conv2d) and layer.standardize:  # once, instead of for every batch
            layer.weight.copy_(layer.effective_weight())
            layer.standardize = False
    encoder.to(evaluator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if weights.backbone is None:
        evaluator.set_statistics(encoder, source, config.seed)
    return encoder, evaluator


def _fill_from_data(config: Config, source: Source) -> Config:
    options: dict[str, Any] = {"channels": config.channels, "value_range": config.pixel_range}
    complete = None not in (config.input_size, config.mean, config.std)
    # With all else known, a glance is enough to tell that the files have 8 bits and need no range.
    stats = measure(source.subset(slice(None, None, 1 + len(source) // GLANCE)) if complete else source, 0, **options)
    if complete and stats.value_range != config.pixel_range:
        stats = measure(source, 0, **options)
    measured = {
        "model": "ws_resnet18",
        "stem": "standard",
        "input_size": max(min(stats.height, stats.width, 224), 4),
        "channels": stats.channels,
        "pixel_range": stats.value_range,
        "mean": stats.mean,
        "std": stats.std,
    }
    config = config.replace(**{name: value for name, value in measured.items() if getattr(config, name) is None})
    if not len(need(config.mean)) == len(need(config.std)) == config.channels:
        raise UserError(f"--mean and --std need one number for each of the {config.channels} channels.")
    return config


def checked_run(
    evaluator: Evaluator, model: nn.Module, source: Source, step: Step = keep_features
) -> Iterator[Results]:
    """One pass over `source` that refuses to give a result made of nothing, or of NaN."""

    def checked(outputs_bd: Tensor) -> Results:
        return step(outputs_bd) | {"finite": outputs_bd.isfinite().all(1)}

    count = 0
    for results in evaluator.run(model, evaluator.batches(source), checked):
        if not (finite_b := results.pop("finite")).all():
            raise UserError(
                f"The model gives NaN or infinity for {printable(source.name(int(results['indices'][~finite_b][0])))}. "
                "Try --precision fp32; if that fails too, the weights or --mean and --std are at fault."
            )
        count += len(finite_b)
        yield results
    if not count:
        raise UserError(f"None of {len(source):,} images is readable. The check command gives the reasons.")


def store_features(batches: Iterable[Results], folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The features, in a nameless file in `folder` because a million may not fit in memory, and their indices.

    Collective. Only the master keeps the features; other ranks get an empty array.
    """
    with contextlib.ExitStack() as stack:
        file, indices = None, []

        def append(features_bd: np.ndarray) -> None:
            nonlocal file
            try:
                file = file or stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
                features_bd.tofile(file)
            except OSError as error:
                raise write_error(folder, error) from None

        for results in batches:
            indices.append(results["indices"].numpy().copy())
            features_bd = results["features"].numpy()
            dist.on_master(partial(append, features_bd))
        indices_n = np.concatenate(indices)
        if file is None:
            return features_bd[:0], indices_n
        return np.memmap(file, features_bd.dtype, "r", shape=(len(indices_n), features_bd.shape[1])), indices_n


def output_file(config: Config, example: str) -> Path:
    """--out, checked before the work starts."""
    if not config.out:
        raise UserError(f"Name the file to write, as in --out {example}.")
    out = Path(config.out)
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file, such as {out / example}.")
    inputs = (*config.data_path, (config.init_weight or ".").removeprefix("ws:"))
    if belongs_to_run(out) or os.path.realpath(out) in map(os.path.realpath, inputs):
        raise UserError(f"--out {out} is a run's file, or one of this command's inputs. Name another file.")
    dist.on_master(lambda: writable_folder(out.parent))
    return out


def writable_folder(folder: str | Path) -> Path:
    """The nearest folder that exists at or above `folder`. Nothing is created until there are results to write."""
    found = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if os.path.lexists(path))
    if not found.is_dir() or not os.access(found, os.W_OK):
        raise UserError(f"Cannot write in {folder}: {found} is not a folder that can be written. Choose another.")
    return found


def record(command: str, config: Config, metrics: Mapping[str, float], details: Mapping[str, Any]) -> None:
    """Append a dated block to eval_results.txt and a row to metrics.jsonl, if there is an --exp_dir. Collective."""
    now = datetime.now().astimezone(pytz.timezone(config.timezone) if config.timezone else None)
    about = {"weights": config.init_weight, "data": " ".join(config.data_path), **details}
    about = {name: value for name, value in about.items() if value is not None}
    lines = [f"== {command}, {now:%Y-%m-%d %H:%M:%S %Z} =="]
    lines += [printable(f"{name} = {value}") for name, value in about.items()]
    lines += [f"{name} = {round(value, 4)}" for name, value in metrics.items()]

    def write(folder: Path) -> None:
        # In a training run's folder the row stands at that run's latest step, and `command` marks it as a guest.
        step = max((row["step"] for row in read_rows(folder)), default=0)
        _append(folder / "eval_results.txt", "\n".join(lines) + "\n\n")
        _append(folder / "metrics.jsonl", json.dumps({"step": step, "command": command, **about, **metrics}) + "\n")

    if config.exp_dir:
        dist.on_master(partial(write, Path(config.exp_dir)))


def _append(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            cut_short = file.read(1) not in (b"", b"\n")  # by a kill
            file.write(b"\n" * cut_short + text.encode())
    except OSError as error:
        raise write_error(path, error) from None
