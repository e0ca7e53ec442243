"""Checking LZW data before it is decoded: imagecodecs 2026.3 follows a code that is not in its table, and can crash.

After each CLEAR the widths of the codes follow a fixed order, so a whole run of them is checked at once.
"""

import bisect
import functools

import numpy as np

from diptych.data.decoding.formats import Unreadable

_CLEAR, _END = 256, 257
_GREATEST = _END + np.arange(5120, dtype=np.uint32)  # the greatest code that exists at each step after a CLEAR


def check_lzw(stream: bytes) -> None:
    is_old = len(stream) > 1 and stream[0] == 0 and bool(stream[1] & 1)  # this variant packs the lowest bit first
    # The 32 bits that start at each byte.
    words = np.ndarray(len(stream), "<u4" if is_old else ">u4", stream + bytes(3), strides=(1,))
    at = 9  # in bits, after the first CLEAR
    while True:
        ends, places, shifts, masks = _layout(is_old, at % 8)
        # The last code is not checked: nothing can follow it, and some writers give it the wrong width.
        count = bisect.bisect_right(ends, 8 * len(stream) - at - 9)
        if not count:
            return
        run = words[at // 8 : at // 8 + places[count - 1] + 1].astype(np.uint32)
        codes = run.take(places[:count]) >> shifts[:count] & masks[:count]
        stops = (codes == _CLEAR) | (codes == _END) | (codes > _GREATEST[:count])
        first = int(stops.argmax())
        if not stops[first] or codes[first] == _END:
            return
        if codes[first] != _CLEAR:
            raise Unreadable("damaged TIFF: its LZW data is corrupt")
        at += ends[first]


@functools.cache
def _layout(is_old: bool, first_bit: int) -> tuple[list[int], np.ndarray, np.ndarray, np.ndarray]:
    """For each code of a run: the bits used up to its end, its first byte, and how to cut it out of that word."""
    widths = 9 + np.searchsorted([511, 1023, 2047], _GREATEST - is_old, side="right")  # the old variant widens later
    ends = np.cumsum(widths)
    places, bits = np.divmod(first_bit + ends - widths, 8)
    shifts = bits if is_old else 32 - widths - bits
    return ends.tolist(), places, shifts.astype(np.uint32), (2**widths - 1).astype(np.uint32)
