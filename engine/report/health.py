"""The signs of collapse, shared by the training loop's warning and the report's verdict."""

from collections.abc import Mapping
from typing import Any

# An untrained head maps all images close together and its loss starts at chance, so early steps prove nothing.
SETTLING_STEPS = 20
STUCK_STEPS = 100


def collapse_reason(row: Mapping[str, Any]) -> str | None:
    """Why a row of metrics.jsonl shows collapse, as a clause, or None if it does not.

    A rank that merely falls is no sign: healthy training from random weights often lowers it severalfold at first.
    """
    step, rank, neg_cos = row.get("step", 0), row.get("effective_rank"), row.get("neg_cos")
    loss, chance = row.get("loss"), row.get("chance_loss")
    no_gap = neg_cos is not None and neg_cos > 0.95 and (row.get("pos_cos") or 1) - neg_cos < 0.002
    if step >= SETTLING_STEPS and neg_cos is not None and (neg_cos > 0.99 or no_gap):
        return f"different images get the same embedding (their mean cosine is {neg_cos:.3f})"
    if step >= SETTLING_STEPS and rank is not None and rank < 1.5:
        return f"the features hardly vary between images (effective rank {rank:.1f})"
    if step >= STUCK_STEPS and loss is not None and chance and loss > 0.99 * chance:
        return f"the loss ({loss:.3g}) is no lower than guessing would give ({chance:.3g})"
    return None
