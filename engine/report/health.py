"""The signs of a run that does not learn, shared by the training loop's warnings and the report's verdict."""

from collections.abc import Mapping, Sequence
from typing import Any

from diptych.engine.store.run.checkpoint import BEST_ENCODER

# An untrained head maps all images close together and its loss starts at chance, so early steps prove nothing.
SETTLING_STEPS = 20
STUCK_STEPS = 100
LATE_SHARE = 0.5  # of the run; before that, a healthy score is often still below raw pixels


def collapse_reason(row: Mapping[str, Any]) -> str | None:
    """Why a row of metrics.jsonl shows collapse, as a clause, or None if it does not.

    A rank that merely falls is no sign: healthy training from random weights often lowers it severalfold at first.
    """
    step, rank, neg_cos = row.get("step", 0), row.get("effective_rank"), row.get("neg_cos")
    loss, chance = row.get("loss"), row.get("chance_loss")
    loss_share = loss / chance if loss is not None and chance else 0.0
    gap = (row.get("pos_cos") or 1) - (neg_cos or 0)
    no_gap = neg_cos is not None and neg_cos > 0.95 and gap < 0.002
    # Each of these alone also occurs in healthy runs.
    crowded_and_guessing = neg_cos is not None and neg_cos > 0.9 and gap < 0.01 and loss_share > 0.98
    if step >= SETTLING_STEPS and neg_cos is not None and (neg_cos > 0.99 or no_gap or crowded_and_guessing):
        return f"different images get the same embedding (their mean cosine is {neg_cos:.3f})"
    if step >= SETTLING_STEPS and rank is not None and rank < 1.5:
        return f"the features hardly vary between images (effective rank {rank:.1f})"
    if step >= STUCK_STEPS and loss_share > 0.99:
        return f"the loss ({loss:.3g}) is no lower than guessing would give ({chance:.3g})"
    return None


def best_row(scores: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Of a pretraining run's rows of scores, the first with the highest kNN accuracy. Without labels, step 0's."""
    return max(scores, key=lambda row: row.get("knn_top1", -1.0))


def below_start_warning(scores: Sequence[Mapping[str, Any]]) -> str | None:
    """What to say when a run from trained weights scores below them, or None."""
    latest, best = scores[-1], best_row(scores)
    if latest.get("gain", 0) >= 0:
        return None
    way_out = f"are in {BEST_ENCODER}, from step {best['step']}" if best["step"] else "are those of --init_weight"
    return (
        f"At step {latest['step']}, the score is below that of the starting weights ({latest['gain']:+.1f} ± "
        f"{latest['gain_margin']:.1f} points). The best weights so far {way_out}."
    )


def below_pixels_warning(scores: Mapping[str, Any], last_step: int) -> str | None:
    """What to say about a score that is clearly below raw pixels when much of the run is over, or None."""
    gain, margin = scores.get("pixel_gain", 0), scores.get("pixel_gain_margin", 0)
    if not LATE_SHARE * last_step <= scores["step"] < last_step or gain >= -margin:  # the last step has the verdict
        return None
    return (
        f"At step {scores['step']} of {last_step}, the score is worse than raw pixels ({gain:+.1f} ± {margin:.1f} "
        "points). Check that what tells your classes apart survives the views, or start from a download."
    )
