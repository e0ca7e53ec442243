"""Checking LZW data before it is decoded: imagecodecs 2026.3 follows a code that is not in its table, and can crash.

After each CLEAR the widths of the codes follow a fixed order, so a whole run of them is checked at once.
"""

import numpy as np

from diptych.data.decoding.formats import Unreadable

_CLEAR, _END = 256, 257
_GREATEST = _END + np.arange(5120, dtype=np.uint32)  # the greatest code that exists at each step after a CLEAR


def _layout(is_old: bool) -> tuple[np.ndarray, np.ndarray]:
    """The width and the first bit of each code of a run. The old variant widens one code later."""
    widths = 9 + np.searchsorted([511, 1023, 2047], _GREATEST - is_old, side="right").astype(np.uint32)
    return widths, np.cumsum(widths, dtype=np.uint32) - widths


_LAYOUTS = {is_old: _layout(is_old) for is_old in (False, True)}


def check_lzw(stream: bytes) -> None:
    is_old = len(stream) > 1 and stream[0] == 0 and bool(stream[1] & 1)  # it packs the lowest bit first
    widths, starts = _LAYOUTS[is_old]
    words = np.ndarray(len(stream), "<u4" if is_old else ">u4", stream + bytes(3), strides=(1,))  # one at each byte
    at = 9  # in bits, after the first CLEAR
    # The last code is not checked: nothing can follow it, and some writers give it the wrong width.
    while (count := int(np.searchsorted(starts, max(0, 8 * len(stream) - at - 17)))) > 0:
        bits = starts[:count] + at % 8
        shifts = bits & 7 if is_old else 32 - widths[:count] - (bits & 7)
        codes = words[at // 8 :][bits >> 3] >> shifts & (1 << widths[:count]) - 1
        stops = (codes == _CLEAR) | (codes == _END) | (codes > _GREATEST[:count])
        first = int(stops.argmax())
        if not stops[first] or codes[first] == _END:
            return
        if codes[first] != _CLEAR:
            raise Unreadable("damaged TIFF: its LZW data is corrupt")
        at += int(starts[first] + widths[first])
