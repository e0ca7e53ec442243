"""What one rank may learn between two steps, and all must act on."""

from typing import NamedTuple

import torch

from diptych import dist


class News(NamedTuple):
    signal_number: int  # 0 if there was no signal
    save_is_due: bool
    unreadable: list[tuple[str, str]]  # files, with their reasons
    error: str


def share_news(own: News) -> News:
    """All ranks' news together. Mostly there is none, which costs one tiny exchange between the hosts."""
    if not dist.allreduce(torch.tensor([int(any(own))])):
        return own
    everyone = dist.gather_object(own)
    return News(
        signal_number=max(news.signal_number for news in everyone),
        save_is_due=any(news.save_is_due for news in everyone),
        unreadable=[pair for news in everyone for pair in news.unreadable],
        error=next((news.error for news in everyone if news.error), ""),
    )
