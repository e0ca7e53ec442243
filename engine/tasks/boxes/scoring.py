"""Average precision as COCO defines it, the threshold that counts best, and what the simplest guess scores."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from diptych.data.boxes.stored import CROWD, PLAIN, Boxes
from diptych.engine.evaluation.intervals import jackknife_interval
from diptych.engine.evaluation.scores import Metrics, counted, with_interval
from diptych.engine.inference.boxes import Detections, suppress

LEAST_CONFIDENCE = 0.02  # AP also needs the boxes that nobody would act on
IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
MOST_BOXES = 100  # of a class in an image, as in COCO. An image with more objects than that gets twice their number
BLOCKS = 30  # of groups, which the interval leaves out in turn
HIT, FALSE, IGNORED = 1, 0, -1
GUESSED_FROM, GUESSES = 400, 20  # boxes of a class


class Matches(NamedTuple):
    """Of one image."""

    found: Detections
    outcomes_tn: np.ndarray  # for each of the IOUS and each box that was found
    true_labels_m: np.ndarray  # of the objects that count
    true_corners_m4: np.ndarray
    found_with_m: np.ndarray  # the confidence of each one's box at an IoU of 0.5, or 0


def match(found: Detections, true: Boxes, classes: Sequence[str]) -> Matches:
    """The most confident box takes the free object of its class that it overlaps most, and so on down."""
    labels_m, counts_m = true.labels(classes), true.kinds_n == PLAIN
    outcomes_tn = np.full((len(IOUS), len(found.labels_n)), FALSE, np.int8)
    found_with_m, is_kept_n = np.zeros(len(labels_m), np.float32), np.ones(len(found.labels_n), bool)
    for label in np.unique(found.labels_n):
        boxes_d, objects_g = np.flatnonzero(found.labels_n == label), np.flatnonzero(labels_m == label)
        most = MOST_BOXES if len(objects_g) <= MOST_BOXES else 2 * len(objects_g)
        is_kept_n[boxes_d[most:]] = False
        is_crowd_g = true.kinds_n[objects_g] == CROWD
        ious_dg = _ious(found.corners_n4[boxes_d[:most]], true.corners_n4[objects_g], is_crowd_g)
        is_free_tg = np.ones((len(IOUS), len(objects_g)), bool)
        for row in np.flatnonzero((ious_dg >= IOUS[0]).any(1)):
            # An object that counts comes before one that does not, and of equals the last, as in pycocotools.
            ranks_tg = (ious_dg[row] + counts_m[objects_g]) * (is_free_tg & (ious_dg[row] >= IOUS[:, None]))
            levels = np.flatnonzero(ranks_tg.any(1))
            taken = len(objects_g) - 1 - ranks_tg[levels, ::-1].argmax(1)
            is_free_tg[levels, taken] = is_crowd_g[taken]
            outcomes_tn[levels, boxes_d[row]] = np.where(counts_m[objects_g[taken]], HIT, IGNORED)
            found_with_m[objects_g[taken[levels == 0]]] = found.confidences_n[boxes_d[row]]
    kept = Detections(*(values[is_kept_n] for values in found))
    return Matches(
        kept, outcomes_tn[:, is_kept_n], labels_m[counts_m], true.corners_n4[counts_m], found_with_m[counts_m]
    )


def average_precisions(images: Sequence[Matches], classes: int, is_used_ri: np.ndarray) -> np.ndarray:
    """(rows, classes, IOUS) in percent, for each row's choice of images. NaN for a class without objects."""
    owners_n = np.repeat(np.arange(len(images)), [len(image.found.labels_n) for image in images])
    labels_n = np.concatenate([image.found.labels_n for image in images])
    order_n = np.argsort(-np.concatenate([image.found.confidences_n for image in images]), kind="stable")
    outcomes_tn = np.concatenate([image.outcomes_tn for image in images], axis=1)
    objects_rc = is_used_ri @ np.stack([np.bincount(image.true_labels_m, minlength=classes) for image in images])
    found_rct = np.full((len(is_used_ri), classes, len(IOUS)), np.nan)
    for label in range(classes):
        own_d = order_n[labels_n[order_n] == label]
        for level, outcomes_d in enumerate(outcomes_tn[:, own_d]):
            counted_d = own_d[outcomes_d != IGNORED]
            hits_h = np.flatnonzero(outcomes_tn[level, counted_d] == HIT)
            for row in np.flatnonzero(objects_rc[:, label]):
                is_used_d = is_used_ri[row, owners_n[counted_d]]
                places_h = np.cumsum(is_used_d)[hits_h[is_used_d[hits_h]]]
                found_rct[row, label, level] = _area_under_curve(places_h, objects_rc[row, label])
    return found_rct


def score_matches(images: Sequence[Matches], classes: Sequence[str], groups_n: np.ndarray, threshold: float) -> Metrics:
    """Empty if the images have no objects."""
    if not any(len(image.true_labels_m) for image in images):
        return {}
    blocks_n = np.unique(groups_n, return_inverse=True)[1] % BLOCKS
    members_nb = np.eye(blocks_n.max() + 1)[blocks_n]
    known: dict[bytes, np.ndarray] = {}

    def precisions(blocks_rb: np.ndarray) -> np.ndarray:
        if (key := blocks_rb.tobytes()) not in known:
            known[key] = average_precisions(images, len(classes), blocks_rb[:, blocks_n] > 0)
        return known[key]

    by_class_ct = precisions(members_nb.sum(0, keepdims=True))[0]
    return {
        **with_interval("ap", jackknife_interval(lambda rows: _mean(precisions(rows)), members_nb, blocks_n)),
        **with_interval(
            "ap50", jackknife_interval(lambda rows: _mean(precisions(rows)[..., :1]), members_nb, blocks_n)
        ),
        **counted(groups_n),
        **count_outcomes(images, len(classes), threshold),
        **{f"class_ap_{name}": float(own.mean()) for name, own in zip(classes, by_class_ct) if not np.isnan(own[0])},
        **{f"class_ap50_{name}": float(own[0]) for name, own in zip(classes, by_class_ct) if not np.isnan(own[0])},
    }


def count_outcomes(images: Sequence[Matches], classes: int, threshold: float) -> Metrics:
    """At an IoU of 0.5. `count_error` is by how many objects an image's counts are off, summed over the classes."""
    hits = false_boxes = objects = count_error = 0
    for image in images:
        counts_n = (image.found.confidences_n > np.float32(threshold)) & (image.outcomes_tn[0] != IGNORED)
        hits += int((image.outcomes_tn[0, counts_n] == HIT).sum())
        false_boxes += int((image.outcomes_tn[0, counts_n] == FALSE).sum())
        objects += len(image.true_labels_m)
        found_c, true_c = (
            np.bincount(own, minlength=classes) for own in (image.found.labels_n[counts_n], image.true_labels_m)
        )
        count_error += int(np.abs(found_c - true_c).sum())
    outcomes = {"hits": hits, "misses": objects - hits, "false_boxes": false_boxes}
    return {"min_confidence": threshold, **outcomes, "count_error": count_error / len(images)}


def best_threshold(images: Sequence[Matches]) -> float | None:
    """The one with the highest F1 at an IoU of 0.5, in hundredths, and of several the middle one."""
    thresholds_k = np.arange(5, 96) / 100
    confidences_n = np.concatenate([image.found.confidences_n for image in images])
    outcomes_n = np.concatenate([image.outcomes_tn[0] for image in images])
    hits_k, false_k = (
        len(own) - np.searchsorted(np.sort(own), thresholds_k.astype(np.float32), "right")
        for own in (confidences_n[outcomes_n == HIT], confidences_n[outcomes_n == FALSE])
    )
    if not hits_k.any():
        return None
    f1_k = 2 * hits_k / (hits_k + false_k + sum(len(image.true_labels_m) for image in images))
    best = thresholds_k[f1_k == f1_k.max()]
    return float(best[len(best) // 2])


def score_guessing(truths: Sequence[Boxes], classes: Sequence[str]) -> Metrics:
    """Every image gets the boxes that recur most in the other half of them, whatever it shows."""
    guesses = [_commonest_boxes(truths[1 - half :: 2], classes) for half in range(2)]
    images = []
    for number, true in enumerate(truths):
        guess = guesses[number % 2]
        images.append(match(guess._replace(corners_n4=guess.corners_n4 * np.tile(true.shape[::-1], 2)), true, classes))
    found_1ct = average_precisions(images, len(classes), np.ones((1, len(images)), bool))
    return {"constant_ap": float(_mean(found_1ct)[0]), "constant_ap50": float(_mean(found_1ct[..., :1])[0])}


def classes_with_unknown(classes: Sequence[str], truths: Mapping[int, Boxes]) -> list[str]:
    """A class that the model lacks counts, with an AP of 0."""
    return [*classes, *sorted({name for boxes in truths.values() for name in boxes.names}.difference(classes))]


def _commonest_boxes(truths: Sequence[Boxes], classes: Sequence[str]) -> Detections:
    """In shares of an image's sides."""
    shares_n4 = np.concatenate([np.zeros((0, 4)), *(boxes.at_shape((1, 1)).corners_n4 for boxes in truths)])
    labels_n = np.concatenate([np.zeros(0), *(boxes.labels(classes) for boxes in truths)])
    rows = [np.zeros((0, 6))]
    for label in np.unique(labels_n):
        own_n4 = shares_n4[labels_n == label][:GUESSED_FROM]
        recurrence_n = (_ious(own_n4, own_n4, np.zeros(len(own_n4), bool)) >= IOUS[0]).sum(1)
        rows_n6 = np.column_stack([own_n4, recurrence_n, np.full(len(own_n4), label)])
        rows.append(suppress(torch.from_numpy(rows_n6))[:GUESSES].numpy())
    rows_n6 = np.concatenate(rows)
    return Detections(rows_n6[:, :4], rows_n6[:, 5].astype(np.int64), rows_n6[:, 4].astype(np.float32))


def _area_under_curve(places_h: np.ndarray, objects: int) -> float:
    """`places_h` has each hit's place among the boxes, from 1. At each recall, the best precision from there on."""
    hits_h = np.arange(1, len(places_h) + 1)
    best_h = np.maximum.accumulate(np.append(hits_h / places_h, 0)[::-1])[::-1]
    return 100 * float(best_h[np.searchsorted(hits_h / objects, RECALLS)].mean())


def _mean(found_rct: np.ndarray) -> np.ndarray:
    return np.nansum(found_rct, axis=(1, 2)) / np.maximum(1, np.isfinite(found_rct).sum((1, 2)))


def _ious(found_d4: np.ndarray, true_g4: np.ndarray, is_crowd_g: np.ndarray) -> np.ndarray:
    """With a crowd, the share of the box that lies in it."""
    starts_dg2 = np.maximum(found_d4[:, None, :2], true_g4[:, :2])
    shared_dg = (np.minimum(found_d4[:, None, 2:], true_g4[:, 2:]) - starts_dg2).clip(0).prod(2)
    found_d1, true_g = (
        (found_d4[:, None, 2:] - found_d4[:, None, :2]).prod(2),
        (true_g4[:, 2:] - true_g4[:, :2]).prod(1),
    )
    return shared_dg / np.where(is_crowd_g, found_d1, found_d1 + true_g - shared_dg).clip(1e-12)
