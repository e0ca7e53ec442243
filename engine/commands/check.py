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
from diptych.configs.sections import DataSettings, InputSettings, ViewSettings
from diptych.configs.settings import UserFlags, to_plain
from diptych.data.loader import make_loader, sample_images
from diptych.data.near_copies import find_near_copies
from diptych.data.outputs import copy_path, make_output_folder, refuse_data_folder, refuse_holding_data
from diptych.data.pixels import PixelFormat, find_channels, to_preview
from diptych.data.skipped import MAX_SHARE, printable
from diptych.data.sources.containers.listing import OUTPUT_MARKER
from diptych.data.sources.index import TEST, TRAIN, UNUSED, VAL
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.values.table import LABELS, NUMBER, Targets
from diptych.data.survey import Survey, find_duplicates, for_each_image, survey
from diptych.data.views.maker import EvalTransform, ViewMaker
from diptych.engine.commands.check_boxes import check_boxes, open_with_any_boxes
from diptych.engine.commands.check_masks import check_masks
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import log_pixels, measure_images, pixel_format, resolve_backbone, resolve_inputs
from diptych.engine.resolve.views import resolve_views
from diptych.engine.results import DataCheck
from diptych.engine.store.outputs import Output
from diptych.engine.tasks import get_task
from diptych.engine.training.new_run import with_method_defaults
from diptych.utils import hardware
from diptych.utils.files import atomic_write, write_error

log = logging.getLogger("diptych")

FORMAT_VERSION = 1
PREVIEW_IMAGES, PREVIEW_VIEWS, PREVIEW_SIDE = 12, 4, 112
TIMED_SECONDS, TIMED_EPOCHS = 3.0, 10
UNBALANCED = 10  # times as many images in the largest class as in the smallest


def outputs(asked: UserFlags) -> list[Output]:
    out = Path(asked["out"])
    refuse_data_folder(out, asked["data_path"])
    files = [Output(out / name, _is_from_a_check) for name in ("report.json", "preview.png", "masks.png", "boxes.png")]
    return [*files, Output(out / "decoded", _is_from_a_check, is_folder=True)] if asked.get("dump") else files


def _is_from_a_check(path: Path) -> bool:
    """A check that was cut short has left no report, but it has marked the folder if that was new."""
    report = path.with_name("report.json")
    if not report.exists():
        return path.is_dir() and path.with_name(OUTPUT_MARKER).exists()
    return {"format_version", "images", "skipped"} <= json.loads(report.read_bytes()).keys()


def run(asked: UserFlags) -> DataCheck:
    if dist.get_world_size() > 1:
        raise UserError("check uses every core from one process. Start it with python, not torchrun.")
    out = Path(asked["out"])
    splits = open_with_any_boxes(asked.section(DataSettings))
    source = splits.all
    refuse_holding_data(out / "decoded", source)
    workers = asked.get("dataloader_workers", hardware.usable_cores())
    make_output_folder(out)

    channels = asked.get("channels") or find_channels(source)
    found = survey(source, channels, workers)
    reasons = found.reasons
    good = np.setdiff1d(np.arange(len(source)), list(reasons))
    skipped = [(source.name(index), reason) for index, reason in sorted(reasons.items())] + splits.unsupported
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "images": len(good)}
    mask_sheet = box_sheet = None
    if len(good):
        readable = source.subset(good)
        inputs, views = _resolve(asked, readable, channels)
        pixels = pixel_format(inputs)
        for note in found.notes:
            log.warning(note)
        report |= _describe(splits, found, good) | to_plain(vars(inputs))
        report["images_per_sec"] = _loading_speed(asked, readable, pixels, views, workers)
        if readable.has_mask().any():
            report["masks"], mask_sheet = check_masks(asked, readable, pixels, workers)
        boxes, box_sheet = check_boxes(readable, pixels, asked.or_default("seed"))
        report |= {"boxes": boxes} if boxes else {}
        if asked.get("dump"):
            _dump(readable, pixels, out / "decoded", workers)
    report["notes"] = found.notes
    report["skipped"] = [{"path": name, "reason": reason} for name, reason in skipped]
    _write(out / "report.json", json.dumps(report, indent=1).encode())
    if not len(good):
        example = printable("{}: {}".format(*skipped[0]))
        raise UserError(
            f"None of the {len(source):,} files is readable ({example}). {out / 'report.json'} has them all."
        )
    _write(out / "preview.png", _preview(readable, inputs, views, asked.or_default("seed")))
    _tell(report, len(reasons) / len(source))
    log.info(f"Wrote {out / 'report.json'} and {out / 'preview.png'}")
    for kind, sheet in (("masks", mask_sheet), ("boxes", box_sheet)):
        path = out / f"{kind}.png"
        if sheet:
            _write(path, sheet)
            log.info(f"{path} shows the {kind} on their images, as they will be learned.")
        elif path.is_file():  # of an earlier check
            path.unlink()
    return DataCheck(out, len(good), report)


def _resolve(asked: UserFlags, source: Source, channels: int) -> tuple[InputSettings, ViewMaker]:
    """The input and the views that a run would choose, with the views made in the loader."""
    method = get_task(asked.or_default("method")).model_class
    draft = Draft({**with_method_defaults(asked), "views_on": "loader", "channels": channels})
    stats = measure_images(draft, source)
    resolve_backbone(draft)
    inputs = resolve_inputs(draft, stats, method.size_rule(draft.backbone))
    resolve_views(draft, stats)
    log_pixels(pixel_format(inputs))
    return inputs, ViewMaker.from_settings(draft.section(ViewSettings), inputs.input_size, inputs.resize)


def _describe(splits: Splits, found: Survey, good: np.ndarray) -> dict[str, Any]:
    source, facts, sides = splits.all, found.facts[good], splits.sides()[good]
    is_train, is_val, is_test = (sides == side for side in (TRAIN, VAL, TEST))
    labels, targets = source.labels[good], source.subset(good).targets

    def count_classes(side: np.ndarray) -> dict[str, int]:
        counts = np.bincount(labels[side & (labels >= 0)], minlength=len(source.classes))
        return dict(zip(source.classes, counts.tolist()))

    def spread(values: np.ndarray) -> dict[str, int]:
        return {"least": int(values.min()), "median": int(np.median(values)), "most": int(values.max())}

    sets = find_duplicates(facts["digest"])
    named = [[source.name(index) for index in good[members]] for members in sets]
    return {
        "train_images": int(is_train.sum()),
        "val_images": int(is_val.sum()),
        "test_images": int(is_test.sum()),
        "height": spread(facts["height"]),
        "width": spread(facts["width"]),
        "depths": {depth.decode(): count for depth, count in Counter(facts["depth"].tolist()).most_common()},
        "bands": dict(Counter(facts["bands"].tolist()).most_common()),
        "classes": count_classes(is_train),
        "val_classes": count_classes(is_val) if is_val.any() else {},
        "test_classes": count_classes(is_test) if is_test.any() else {},
        "unlabelled": int((~targets.is_known() if targets else labels < 0).sum()),
        **({"target": targets.kind, targets.kind: _describe_targets(targets)} if targets else {}),
        "duplicates": named,
        "duplicates_across_splits": [names for names, own in zip(named, sets) if len(set(sides[own]) - {UNUSED}) > 1],
        "near_copies_across_splits": _name_near_copies(splits, found),
    }


def _describe_targets(targets: Targets) -> dict[str, Any]:
    if targets.kind == LABELS:
        return targets.counts()
    values = targets.values_nk[targets.is_known(), 0]
    ends = dict(zip(("least", "median", "most"), np.quantile(values, [0, 0.5, 1]).tolist())) if len(values) else {}
    return {"name": targets.names[0], "distinct": len(np.unique(values)), **ends}


def _name_near_copies(splits: Splits, found: Survey) -> list[dict[str, Any]]:
    """The closest first. An image of val or test that has an exact copy in train is among the duplicates already."""
    source, digests, train_end = splits.all, found.facts["digest"], len(splits.train)
    val = np.flatnonzero(np.isin(splits.sides(), (VAL, TEST)) & ~np.isin(digests, digests[:train_end]))
    copies = find_near_copies(found.sketches[val], found.sketches[:train_end])
    return [
        {"val": source.name(val[query]), "train": source.name(original), "similarity": round(similarity, 3)}
        for query, original, similarity in sorted(copies, key=lambda copy: -copy.similarity)
    ]


def _tell(report: dict[str, Any], unreadable_share: float) -> None:
    height, width = ("{least} to {most} (median {median})".format(**report[side]) for side in ("height", "width"))
    depths = ", ".join(f"{count:,} {depth}" for depth, count in report["depths"].items())
    in_test = f" and {report['test_images']:,} in test" * bool(report["test_images"])
    log.info(f"{report['images']:,} readable images, {report['val_images']:,} of them in val{in_test}: {depths}.")
    log.info(f"Heights {height}, widths {width}; the model gets {report['channels']} channels.")
    if counts := report["classes"]:
        least, most = min(counts, key=counts.get), max(counts, key=counts.get)
        line = printable(
            f"{len(counts)} classes, from {counts[least]:,} images ({least}) to {counts[most]:,} ({most})."
        )
        (log.warning if counts[most] > UNBALANCED * counts[least] else log.info)(line)
    if counts := {name: own["yes"] for name, own in report.get(LABELS, {}).items()}:
        least, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
        log.info(
            printable(f"{len(counts)} labels, on {counts[least]:,} images ({least}) to {counts[most]:,} ({most}).")
        )
    if "median" in report.get(NUMBER, {}):
        line = "{name} has {distinct:,} values, from {least:g} to {most:g} (median {median:g})."
        log.info(printable(line.format(**report[NUMBER])))
    log.info(f"This machine loads {report['images_per_sec']:,.0f} images a second, with their views.")
    if sets := report["duplicates"]:
        log.warning(printable(f"{len(sets):,} sets of exact duplicates, such as {' and '.join(sets[0][:2])}."))
    if leaks := report["duplicates_across_splits"]:
        log.warning(f"{len(leaks):,} of those sets lie in {'two splits' if in_test else 'both train and val'}.")
    if copies := report["near_copies_across_splits"]:
        example = printable("{val} and {train}".format(**copies[0]))
        log.warning(
            f"{len(copies):,} of the {report['val_images'] + report['test_images']:,} images in val"
            f"{' and test' * bool(in_test)} have a near-copy in train, such as {example}. report.json lists them."
        )
    for entry in report["skipped"][:10]:
        log.warning(printable("Skipped {path}: {reason}".format(**entry)))
    if len(report["skipped"]) > 10:
        log.warning(f"Skipped {len(report['skipped']):,} files in all.")
    if unreadable_share > MAX_SHARE:
        log.warning(f"{unreadable_share:.0%} of the files are unreadable. Training stops at over {MAX_SHARE:.0%}.")


def _loading_speed(asked: UserFlags, source: Source, pixels: PixelFormat, views: ViewMaker, workers: int) -> float:
    batch = min(len(source), asked.get("bs", 16))
    options: dict[str, Any] = {"batch_size": batch, "train": True, "workers": workers, "stream": asked.get("stream")}
    started, count = time.perf_counter(), 0
    with contextlib.closing(make_loader(source, pixels, views, **options)) as loader:
        for _ in loader:
            count, seconds = count + batch, time.perf_counter() - started
            if seconds > TIMED_SECONDS or count >= TIMED_EPOCHS * len(source):
                break
    return round(count / seconds, 1)


def _preview(source: Source, inputs: InputSettings, maker: ViewMaker, seed: int) -> bytes:
    """A column for each image: as evaluation sees it, then its training views."""
    size = inputs.input_size
    indices, images = sample_images(source, pixel_format(inputs), PREVIEW_IMAGES, seed)
    rows = EvalTransform.from_settings(inputs)(images)
    for epoch in range(PREVIEW_VIEWS):
        rows += maker(images, indices, seed, epoch)
    cell = (max(1, PREVIEW_SIDE * size[1] // size[0]), PREVIEW_SIDE)
    rows = rows[: 1 + max(PREVIEW_VIEWS, len(maker.crops))]
    sheet = Image.new("RGB", (len(images) * (cell[0] + 2), len(rows) * (cell[1] + 2)), "white")
    for y, row in enumerate(rows):
        for x, view in enumerate(row):
            sheet.paste(Image.fromarray(to_preview(view)).resize(cell), (x * (cell[0] + 2), y * (cell[1] + 2)))
    sheet.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _dump(source: Source, pixels: PixelFormat, folder: Path, workers: int) -> None:
    for _ in for_each_image(partial(_dump_one, source, pixels, folder), source, workers, "Saving"):
        pass


def _dump_one(source: Source, pixels: PixelFormat, folder: Path, index: int) -> None:
    path = copy_path(folder, source.name(index))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(to_preview(pixels.convert(source.read(index)))).save(path, compress_level=1)
    except OSError as error:
        raise write_error(path, error) from None


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
