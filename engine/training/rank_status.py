"""What one rank may learn between two steps, and all must act on."""

from typing import NamedTuple

import torch

from diptych import dist


class RankStatus(NamedTuple):
    signal_number: int  # 0 if there was no signal
    save_is_due: bool
    time_is_up: bool  # that of --budget_minutes
    unreadable: list[tuple[str, str]]  # files, with their reasons
    error: str


def share_status(own: RankStatus) -> RankStatus:
    """All ranks' status together. Mostly there is none, which costs one tiny exchange between the hosts."""
    if not dist.allreduce(torch.tensor([int(any(own))])):
        return own
    everyone = dist.gather_object(own)
    return RankStatus(
        signal_number=max(status.signal_number for status in everyone),
        save_is_due=any(status.save_is_due for status in everyone),
        time_is_up=any(status.time_is_up for status in everyone),
        unreadable=[pair for status in everyone for pair in status.unreadable],
        error=next((status.error for status in everyone if status.error), ""),
    )
