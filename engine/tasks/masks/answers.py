"""A saved segmenter's head, its answers, and the folder of masks that `predict` writes."""

import dataclasses
import functools
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.configs.settings import UserFlags
from diptych.data.masks.legend import Legend
from diptych.data.outputs import copy_path, refuse_data_folder
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.engine.evaluation.scores import describe, prefixed
from diptych.engine.evaluation.splits import data_settings, groups_of, with_groups
from diptych.engine.inference.heads import PixelHead
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Results, none_readable, not_finite
from diptych.engine.inference.tiles import ClassMap, predict_maps
from diptych.engine.results import MaskAnswer, PredictedMasks
from diptych.engine.store.outputs import Output, check_outputs
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.masks.network import Decoder, MaskNetwork
from diptych.engine.tasks.masks.scoring import MaskScores
from diptych.utils.files import atomic_write, watch, write_error

log = logging.getLogger("diptych")

MARK = "Diptych mask"  # the key of a text in each file, whose value is the format's version and the pixels' checksum
FORMAT_VERSION = 1
CLASS_LIST = "classes.csv"  # with which the masks keep their names when they are read as data


class MaskHead(PixelHead):
    def __init__(self, weights: Weights, encoder: nn.Module) -> None:
        super().__init__()
        assert weights.head and weights.classes
        self.classes = weights.classes
        self.legend, self.window = from_extras(weights.extras)
        self.values = list(range(len(self.classes))) if self.legend.is_coloured else self.legend.codes
        self.decoder = Decoder(encoder, weights.settings["channels"], len(self.classes))
        self.decoder.to(next(iter(weights.head.values())).dtype).load_state_dict(weights.head)

    def network(self, encoder: nn.Module) -> nn.Module:
        return MaskNetwork(encoder, self.decoder)

    def maps(self, model: Model, source: Source) -> Iterator[list[ClassMap]]:
        """See `predict_maps`."""
        return predict_maps(self.network(model.encoder), model.predictor, source, self.window)

    def answer(self, outputs: Results) -> MaskAnswer:
        return MaskAnswer(np.array(self.legend.to_image(outputs["classes"].numpy())))


def to_extras(legend: Legend, window: Size) -> dict[str, Any]:
    """What a segmenter's files hold beside its weights."""
    return {"legend": dataclasses.asdict(legend), "window": list(window)}


def from_extras(extras: dict[str, Any]) -> tuple[Legend, Size]:
    height, width = extras["window"]
    return Legend(**extras["legend"]), (height, width)


def write_masks(model: Model, source: Source, asked: UserFlags) -> PredictedMasks:
    """Collective."""
    if "out" not in asked:
        raise UserError("A segmenter writes its masks into a folder. Name it with --out.")
    for name in ("probabilities", "distance"):
        if asked.get(name):
            raise UserError(f"--{name} is for classifiers, and {asked['init_weight']} is a segmenter. Leave it out.")
    out = Path(asked["out"])
    dist.on_master(lambda: refuse_data_folder(out, asked["data_path"]))
    targets = [copy_path(out, source.name(index)) for index in range(len(source))]
    head = model.head
    assert isinstance(head, MaskHead)
    class_list = head.legend.to_class_list().encode()
    named = [Output(out / CLASS_LIST, lambda path: path.read_bytes() == class_list)] * bool(head.legend.class_names)
    check_outputs([Output(path, _is_own) for path in dist.on_master(lambda: _existing(out, targets))] + named, asked)
    for path in targets:
        watch(path, _is_own)

    scores = MaskScores(head.legend, source)
    written: list[int] = []

    def save(finished: list[ClassMap]) -> None:
        for class_map in finished:
            if not class_map.is_finite:
                raise not_finite(source.name(class_map.index))
            _write(head.legend, class_map, targets[class_map.index])
            scores.add(class_map)
            written.append(class_map.index)

    for finished in head.maps(model, source):
        dist.together(functools.partial(save, finished))
    indices = sorted(index for part in dist.gather_object(written) for index in part)
    if not indices:
        raise none_readable(source)
    if named:
        dist.on_master(lambda: _write_class_list(out / CLASS_LIST, class_list))
    model.predictor.samples = len(indices)
    metrics = model.predictor.finish("predict", _score_known(scores, source, asked))
    log.info(f"Wrote {len(indices):,} masks into {out}")
    return PredictedMasks(out, [source.name(i) for i in indices], [targets[i] for i in indices], metrics)


def _score_known(scores: MaskScores, source: Source, asked: UserFlags) -> dict[str, float]:
    """On those images, if any, that have a mask."""
    if not (has_mask_n := source.has_mask()).any():
        return {}
    [with_masks], _ = with_groups([source.subset(np.flatnonzero(has_mask_n))], data_settings(asked))
    groups_n = np.full(len(source), -1)
    groups_n[has_mask_n] = groups_of(with_masks)
    if found := scores.finish(groups_n):
        images = "images with a mask, including any that it learned from"
        log.info(f"The mIoU is {describe(prefixed('predict', found), 'predict', 'miou', images)}.")
    for name, reason in list(scores.unusable.items())[:10]:
        log.warning(printable(f"Not scored: {name}: {reason}"))
    return found


def _existing(out: Path, targets: list[Path]) -> list[Path]:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and a segmenter writes a folder of masks. Choose another --out.")
    return [path for path in targets if path.exists()] or targets[:1]  # one is enough to see if the place is writable


def _write(legend: Legend, class_map: ClassMap, path: Path) -> None:
    image = legend.to_image(class_map.classes_hw)
    notes = PngInfo()
    notes.add_text(MARK, _signature(image))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(path, error) from None
    with atomic_write(path) as file:
        image.save(file, "PNG", pnginfo=notes)


def _write_class_list(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def _is_own(path: Path) -> bool:
    """A mask that someone has corrected is that person's work."""
    with Image.open(path) as image:
        return image.info.get(MARK) == _signature(image)


def _signature(image: Image.Image) -> str:
    return f"{FORMAT_VERSION} {zlib.crc32(image.tobytes())}"
