"""The check command: what is in the data, and what would go wrong in a long run."""

import contextlib
import io
import json
import logging
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.schema import Config, need
from diptych.data.decoding.formats import Unreadable
from diptych.data.loader import make_loader, sample_images
from diptych.data.outputs import make_output_folder, refuse_data_folder, refuse_holding_data
from diptych.data.pixels import PixelFormat, measure, to_preview
from diptych.data.skipped import MAX_SHARE, printable
from diptych.data.sources.opening import open_data
from diptych.data.sources.source import Source, Splits
from diptych.data.survey import find_duplicates, for_each_image, survey
from diptych.data.views.maker import EvalTransform, ViewMaker
from diptych.engine.resolve import rules as fitting
from diptych.utils import hardware
from diptych.utils.files import atomic_write, write_error

log = logging.getLogger("diptych")

FORMAT_VERSION = 1
PREVIEW_IMAGES, PREVIEW_VIEWS, PREVIEW_SIDE = 12, 4, 112
TIMED_SECONDS, TIMED_EPOCHS = 3.0, 10
UNBALANCED = 10  # times as many images in the largest class as in the smallest


def run(config: Config) -> None:
    if dist.get_world_size() > 1:
        raise UserError("check uses every core from one process. Start it with python, not torchrun.")
    out = Path(need(config.out))
    refuse_data_folder(out, config.data_path)
    splits = open_data(config.data_path, label_column=config.label_column, group_column=config.group_column)
    source = splits.all
    refuse_holding_data(out / "decoded", source)
    workers = hardware.usable_cores() if config.dataloader_workers is None else config.dataloader_workers
    make_output_folder(out)

    facts, reasons = survey(source, workers)
    if len(reasons) < len(source):
        readable = source.subset(np.flatnonzero(facts["bands"] > 0))
        stats = measure(readable, 0, channels=config.channels, value_range=config.pixel_range)
        config = fitting.fit_inputs(config, stats)
        for index in np.flatnonzero((facts["bands"] > 0) & (facts["bands"] != stats.channels)).tolist():
            try:
                _pixel_format(config).convert(np.zeros((1, 1, facts["bands"][index]), np.uint8))
            except Unreadable as error:
                reasons[index] = str(error)
    good = np.setdiff1d(np.arange(len(source)), list(reasons))
    skipped = [(source.name(index), reason) for index, reason in sorted(reasons.items())] + splits.unsupported
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "images": len(good)}
    if len(good):
        readable = source.subset(good)
        report |= _describe(splits, facts, good)
        report |= {name: config.to_dict()[name] for name in ("channels", "pixel_range", "mean", "std", "input_size")}
        report["images_per_sec"] = _loading_speed(config, readable, workers)
        _write(out / "preview.png", _preview(config, readable))
        if config.dump:
            _dump(readable, _pixel_format(config), out / "decoded", workers)
    report["skipped"] = [{"path": name, "reason": reason} for name, reason in skipped]
    _write(out / "report.json", json.dumps(report, indent=1).encode())
    if not len(good):
        example = printable("{}: {}".format(*skipped[0]))
        raise UserError(
            f"None of the {len(source):,} files is readable ({example}). {out / 'report.json'} has them all."
        )
    _tell(report, len(reasons) / len(source))
    log.info(f"Wrote {out / 'report.json'} and {out / 'preview.png'}")


def _pixel_format(config: Config) -> PixelFormat:
    return PixelFormat(need(config.channels), config.pixel_range)


def _describe(splits: Splits, facts: np.ndarray, good: np.ndarray) -> dict[str, Any]:
    source, facts, is_val = splits.all, facts[good], good >= len(splits.train)
    labels = source.labels[good]

    def count_classes(side: np.ndarray) -> dict[str, int]:
        counts = np.bincount(labels[side & (labels >= 0)], minlength=len(source.classes))
        return dict(zip(source.classes, counts.tolist()))

    def spread(values: np.ndarray) -> dict[str, int]:
        return {"least": int(values.min()), "median": int(np.median(values)), "most": int(values.max())}

    sets = find_duplicates(facts["digest"])
    named = [[source.name(index) for index in good[members]] for members in sets]
    return {
        "train_images": int((~is_val).sum()),
        "val_images": int(is_val.sum()),
        "height": spread(facts["height"]),
        "width": spread(facts["width"]),
        "depths": {depth.decode(): count for depth, count in Counter(facts["depth"].tolist()).most_common()},
        "bands": dict(Counter(facts["bands"].tolist()).most_common()),
        "classes": count_classes(~is_val),
        "val_classes": count_classes(is_val) if is_val.any() else {},
        "unlabelled": int((labels < 0).sum()),
        "duplicates": named,
        "duplicates_across_splits": [names for names, members in zip(named, sets) if len(set(is_val[members])) > 1],
    }


def _tell(report: dict[str, Any], unreadable_share: float) -> None:
    height, width = ("{least} to {most} (median {median})".format(**report[side]) for side in ("height", "width"))
    depths = ", ".join(f"{count:,} {depth}" for depth, count in report["depths"].items())
    log.info(f"{report['images']:,} readable images, {report['val_images']:,} of them in val: {depths}.")
    log.info(f"Heights {height}, widths {width}; the model gets {report['channels']} channels.")
    if counts := report["classes"]:
        least, most = min(counts, key=counts.get), max(counts, key=counts.get)
        line = printable(
            f"{len(counts)} classes, from {counts[least]:,} images ({least}) to {counts[most]:,} ({most})."
        )
        (log.warning if counts[most] > UNBALANCED * counts[least] else log.info)(line)
    log.info(f"This machine loads {report['images_per_sec']:,.0f} images a second, with their views.")
    if sets := report["duplicates"]:
        log.warning(printable(f"{len(sets):,} sets of exact duplicates, such as {' and '.join(sets[0][:2])}."))
    if leaks := report["duplicates_across_splits"]:
        log.warning(f"{len(leaks):,} of those sets lie in both train and val, which flatters every score.")
    for entry in report["skipped"][:10]:
        log.warning(printable("Skipped {path}: {reason}".format(**entry)))
    if len(report["skipped"]) > 10:
        log.warning(f"Skipped {len(report['skipped']):,} files in all.")
    if unreadable_share > MAX_SHARE:
        log.warning(f"{unreadable_share:.0%} of the files are unreadable. Training stops at over {MAX_SHARE:.0%}.")


def _loading_speed(config: Config, source: Source, workers: int) -> float:
    views, batch = ViewMaker.from_config(config, need(config.input_size)), min(len(source), config.bs or 16)
    options: dict[str, Any] = {"batch_size": batch, "train": True, "workers": workers, "stream": config.stream}
    started, count = time.perf_counter(), 0
    with contextlib.closing(make_loader(source, _pixel_format(config), views, **options)) as loader:
        for _ in loader:
            count, seconds = count + batch, time.perf_counter() - started
            if seconds > TIMED_SECONDS or count >= TIMED_EPOCHS * len(source):
                break
    return round(count / seconds, 1)


def _preview(config: Config, source: Source) -> bytes:
    """A column for each image: as evaluation sees it, then its training views."""
    size = need(config.input_size)
    indices, images = sample_images(source, _pixel_format(config), PREVIEW_IMAGES, config.seed)
    rows, maker = EvalTransform(size)(images), ViewMaker.from_config(config, size)
    for epoch in range(PREVIEW_VIEWS):
        rows += maker(images, indices, config.seed, epoch)
    cell = (max(1, PREVIEW_SIDE * size[1] // size[0]), PREVIEW_SIDE)
    rows = rows[: 1 + max(PREVIEW_VIEWS, len(maker.crops))]
    sheet = Image.new("RGB", (len(images) * (cell[0] + 2), len(rows) * (cell[1] + 2)), "white")
    for y, row in enumerate(rows):
        for x, view in enumerate(row):
            sheet.paste(Image.fromarray(to_preview(view)).resize(cell), (x * (cell[0] + 2), y * (cell[1] + 2)))
    sheet.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _dump(source: Source, pixel_format: PixelFormat, folder: Path, workers: int) -> None:
    for _ in for_each_image(partial(_dump_one, source, pixel_format, folder), source, workers, "Saving"):
        pass


def _dump_one(source: Source, pixel_format: PixelFormat, folder: Path, index: int) -> None:
    """A list's paths may lead anywhere; their copies stay in `folder`."""
    parts = ["__" if part == ".." else part for part in f"{source.name(index)}.png".split("/") if part]
    path = folder.joinpath(*parts)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(to_preview(pixel_format.convert(source.read(index)))).save(path, compress_level=1)
    except OSError as error:
        raise write_error(path, error) from None


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
