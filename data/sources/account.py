"""The short account of what was understood, with which every command that reads data starts."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from diptych.data.skipped import printable
from diptych.data.sources.index import Index
from diptych.data.sources.source import Splits
from diptych.data.sources.values.table import NUMBER, Targets

log = logging.getLogger("diptych")

TAKEN_FOR_MASKS = "taken for masks or annotations"
_WAYS_OUT = {TAKEN_FOR_MASKS: " To read them as images, give --include '*' and a pattern for just them."}
_SHOWN_CLASSES = 6


def log_account(splits: Splits) -> None:
    source = splits.all
    indexes = [store.index for store in source.stores]
    masks = int(source.has_mask().sum())
    lines = [f"Found {_count(len(source), 'image')}" + f", {masks:,} of them with a mask" * bool(masks) + "."]

    lines += [index.meta["bands"] for index in indexes if "bands" in index.meta]

    if source.targets:
        lines.append(_describe_targets(source.targets, _origin(indexes, "labels_from")))
    elif source.classes:
        shown = ", ".join(name[:40] for name in source.classes[:_SHOWN_CLASSES])
        shown += ", ..." * (len(source.classes) > _SHOWN_CLASSES)
        lines.append(f"Classes: {len(source.classes):,} ({shown}){_origin(indexes, 'labels_from')}.")
        if unlabelled := int(np.count_nonzero(source.labels < 0)):
            lines[-1] += f" Without a label: {_count(unlabelled, 'image')}"
            for name, part in (("val", splits.val), ("test", splits.test)):
                if part is not None and (count := np.count_nonzero(part.labels < 0)):
                    lines[-1] += f", {count:,} in {name}"
            lines[-1] += "."
    else:
        lines.append("Classes: none.")

    lines += _describe_splits(splits, indexes)
    if source.groups is not None:
        stated = source.groups[source.groups >= 0]
        lines.append(f"Groups: {len(np.unique(stated)):,}, from {source.groups_from}.")
        if len(stated) < len(source):
            lines[-1] += f" Without a group: {_count(len(source) - len(stated), 'image')}."
    for line in lines + describe_left_out(indexes):
        log.info(printable(line))
    for warning in list_warnings(splits):
        log.warning(printable(warning))


def _describe_targets(targets: Targets, origin: str) -> str:
    unknown = int(np.count_nonzero(~targets.is_known()))
    if unknown == len(targets.values_nk):
        return "Labels: none that can be read."
    if targets.kind == NUMBER:
        line = f"A number for each image: {np.nanmin(targets.values_nk):g} to {np.nanmax(targets.values_nk):g}{origin}."
        return line + f" Without one: {_count(unknown, 'image')}." * bool(unknown)
    shown = ", ".join(name[:40] for name in targets.names[:_SHOWN_CLASSES])
    shown += ", ..." * (len(targets.names) > _SHOWN_CLASSES)
    line = f"Labels, of which an image may have several: {len(targets.names):,} ({shown}){origin}."
    if unknown:
        line += f" Unknown for {_count(unknown, 'image')}."
        line += " An empty cell is unknown, so write none for an image without a label." * bool(
            targets.lists_all_n.any()
        )
    if partly := int(np.isnan(targets.values_nk).any(1).sum()) - unknown:
        line += f" Partly unknown for {_count(partly, 'image')}."
    return line


def _describe_splits(splits: Splits, indexes: Sequence[Index]) -> list[str]:
    parts = {"train": splits.train, "val": splits.val, "test": splits.test}
    *first, last = (f"{len(part):,} in {name}" for name, part in parts.items() if part is not None)
    lines = [f"Splits: {', '.join(first)} and {last}{_origin(indexes, 'splits_from')}." if first else "Splits: none."]
    if splits.val is not None and any(index.meta.get("test_is_val") for index in indexes):
        lines[0] += " The test split serves as val, for want of one."
    used = sum(len(part or ()) for part in parts.values())
    if unused := len(splits.all) - used:
        lines.append(f"Neither trained on nor scored: {_count(unused, 'image')}, such as {splits.all.name(used)}.")
    return lines


def list_warnings(splits: Splits) -> list[str]:
    notes = [note for store in splits.all.stores for note in store.index.meta["notes"]]
    notes += filter(None, [splits.all.target_doubt, splits.all.targets.problem if splits.all.targets else ""])
    return notes + _describe_unsupported(splits.unsupported)


def describe_left_out(indexes: Sequence[Index]) -> list[str]:
    return [
        f"Left out: {_count(count, unit)} {reason}, such as {example}.{_WAYS_OUT.get(reason, '')}"
        for index in indexes
        for reason, (count, unit, example) in index.meta.get("left_out", {}).items()
    ]


def _describe_unsupported(pairs: list[tuple[str, str]]) -> list[str]:
    examples = {reason: name for name, reason in reversed(pairs)}
    counts = Counter(reason for _, reason in pairs).most_common()
    parts = [f"{reason} ({count:,}, such as {printable(examples[reason])})" for reason, count in counts]
    return [f"{len(pairs):,} images are left out: {'; '.join(parts)}. Convert them to PNG or TIFF."] if pairs else []


def _origin(indexes: Sequence[Index], key: str) -> str:
    telling = [index for index in indexes if index.meta.get(key) and (key != "labels_from" or index.meta["classes"])]
    origins = dict.fromkeys(index.meta[key] for index in telling)
    return f", from {' and '.join(origins)}" if origins else ""


def _count(number: int, unit: str) -> str:
    return f"{number:,} {unit}{'s' * (number != 1)}"
