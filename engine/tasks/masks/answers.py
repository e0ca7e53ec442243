"""A saved segmenter's head, its answers, and the folder of masks and areas that `predict` writes."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.configs.settings import UserFlags
from diptych.data.masks.legend import Legend
from diptych.data.masks.pictures import class_colours, tint
from diptych.data.masks.survey import count_pixels
from diptych.data.pixels import to_preview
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
from diptych.engine.tasks.shared.pictures import overlays_folder, plan_pictures, write_picture
from diptych.utils import spreadsheet
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")

AREAS = "areas.csv"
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
    out, head = Path(asked["out"]), model.head
    assert isinstance(head, MaskHead)
    targets = plan_pictures(out, source, asked)
    overlays = plan_pictures(overlays_folder(out), source, asked) if asked.get("overlays") else []
    class_list = head.legend.to_class_list().encode()
    named = [Output(out / CLASS_LIST, lambda path: path.read_bytes() == class_list)] * bool(head.legend.class_names)
    check_outputs([*named, Output(out / AREAS, spreadsheet.is_sealed)], asked)

    scores = MaskScores(head.legend, source)
    own_areas: dict[int, np.ndarray] = {}

    def save(finished: list[ClassMap]) -> None:
        for class_map in finished:
            index, classes_hw = class_map.index, class_map.classes_hw
            if not class_map.is_finite:
                raise not_finite(source.name(index))
            write_picture(head.legend.to_image(classes_hw), targets[index])
            if overlays:
                image_hw3 = to_preview(model.predictor.pixel_format.convert(source.read(index)))
                write_picture(Image.fromarray(tint(image_hw3, classes_hw, class_colours(head.legend))), overlays[index])
            scores.add(class_map)
            own_areas[index] = count_pixels(classes_hw)[: len(head.classes)]

    for finished in head.maps(model, source):
        dist.together(functools.partial(save, finished))
    areas = {index: area_c for part in dist.gather_object(own_areas) for index, area_c in part.items()}
    if not (indices := sorted(areas)):
        raise none_readable(source)
    paths, areas_nc = [source.name(index) for index in indices], np.stack([areas[index] for index in indices])
    if named:
        dist.on_master(lambda: _write_class_list(out / CLASS_LIST, class_list))
    dist.on_master(lambda: _write_areas(out / AREAS, paths, areas_nc, head.classes))
    model.predictor.samples = len(indices)
    metrics = model.predictor.finish("predict", _score_known(scores, source, asked))
    log.info(f"Wrote {len(indices):,} masks into {out}, with each class's area in {AREAS}")
    if overlays:
        log.info(f"Wrote the overlays into {overlays_folder(out)}")
    masks, overlays = ([files[index] for index in indices if files] for files in (targets, overlays))
    return PredictedMasks(out, paths, masks, metrics, head.classes, areas_nc, overlays)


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


def _write_class_list(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def _write_areas(path: Path, names: list[str], areas_nc: np.ndarray, classes: list[str]) -> None:
    header = ["path", *(f"{unit}_{name}" for unit in ("pixels", "share") for name in classes)]
    rows = (
        [spreadsheet.path_cell(name), *map(str, area_c), *(f"{share:.6f}" for share in area_c / area_c.sum())]
        for name, area_c in zip(names, areas_nc)
    )
    spreadsheet.write_csv(path, spreadsheet.sealed(itertools.chain([header], rows)))
