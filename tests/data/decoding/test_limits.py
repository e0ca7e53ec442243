"""Files that declare more than they hold, missing libraries, and running out of memory."""

import contextlib
import io
import re
import struct
import sys
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from image_files import DEEP, RGB, dicom, heic, ome_part, pages, pillow, raw_tiff, tiff
from image_kinds import KINDS
from PIL import Image
from pydicom import uid

from diptych.configs.errors import UserError
from diptych.data.decoding import decode as decoding
from diptych.data.decoding.decode import decode
from diptych.data.decoding.formats import Unreadable
from diptych.data.pixels import measure
from diptych.data.sources.opening import open_data
from diptych.data.workers import Workers
from diptych.utils.memory import explaining_out_of_memory

SIDE = 20_000  # 400 megapixels, which is under the limit for a file that really holds them


def patched(content, at, layout, *values):
    """`at` is a position, or the bytes after which to write."""
    at = content.index(at) + len(at) if isinstance(at, bytes) else at
    return content[:at] + struct.pack(layout, *values) + content[at + struct.calcsize(layout) :]


def huge_png():
    content = patched(KINDS["clear palette png"][0], 16, ">II", SIDE, SIDE)
    return patched(content, 29, ">I", zlib.crc32(content[12:29]))


def huge_npy():
    header = {"descr": "<f4", "fortran_order": False, "shape": (SIDE, SIDE)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def huge_sparse_tiff():
    return raw_tiff(b"", 8, 1, t256=[SIDE], t257=[SIDE], t278=[SIDE], t259=[8], t273=[0])


HUGE_JPEG = patched(KINDS["jpeg"][0], b"\xff\xc0\0\x11\x08", ">HH", SIDE, SIDE)
GIF = pillow(RGB, "GIF")
HUGE = {
    "gif": patched(GIF, 6, "<HH", SIDE, SIDE),
    "gif frame": patched(GIF, b",\0\0\0\0", "<HH", 65535, 65535),
    "png": huge_png(),
    "jpeg": HUGE_JPEG,
    "jpeg without an end": HUGE_JPEG[:-2],
    "bmp": patched(KINDS["bmp"][0], 18, "<ii", SIDE, SIDE),
    "pnm": b"P6 20000 20000 255\n" + bytes(99),
    "webp": patched(KINDS["webp"][0], 21, "<I", 15999 | 15999 << 14),
    "npy": huge_npy(),
    "tiff": huge_sparse_tiff(),
    "jpeg in tiff": raw_tiff(HUGE_JPEG, 8, 6, 3, t259=[7]),
    "ome planes": ome_part(0).replace(b'SizeZ="1" SizeT="1"', b'SizeZ="99999999999"').replace(b'IFD="0" ', b" " * 8),
    "dicom": dicom(DEEP[..., 0], syntax=uid.RLELossless, stream=bytes(64), Rows=SIDE, Columns=SIDE),
    "jpeg in dicom": dicom(RGB, "YBR_FULL", syntax=uid.JPEGBaseline8Bit, stream=HUGE_JPEG),
    "heic": patched(heic(np.tile(RGB, (8, 4, 1))), b"ispe\0\0\0\0", ">II", 16000, 16000),
}


@pytest.mark.parametrize("kind", HUGE)
def test_a_tiny_file_that_declares_a_huge_size_is_refused_from_its_header(kind):
    with pytest.raises(Unreadable, match=r"declares|too large"):
        decode(HUGE[kind])


def test_a_long_loop_of_pages_is_refused():
    content = pages([RGB[:2, :2]] * 120, metadata=None)
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        looped = patched(content, file.pages.next_page_offset, "<I", file.pages[110].offset)
    with pytest.raises(Unreadable, match="loop"):
        decode(looped)


def test_lzw_is_checked_before_its_decoder_sees_it():
    noise = np.random.default_rng(0).integers(0, 9, (300, 300), np.uint8)  # several runs, with codes of every width
    for content in (pillow(noise, "TIFF", compression="tiff_lzw"), tiff(noise, compression="lzw")):
        np.testing.assert_array_equal(decode(content)[..., 0], noise)
        with pytest.raises(Unreadable, match="LZW data is corrupt"):
            decode(patched(content, len(content) // 2, "4s", b"\xff" * 4))


def test_a_large_blank_mask_is_still_read():
    assert decode(pillow(Image.new("L", (7000, 7000)), "PNG", compress_level=9)).shape == (7000, 7000, 1)


def test_large_dicom_and_heic_files_pass_the_look_at_their_header(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "LARGE_FILE", 0)
    for kind in ("dicom", "heic", "ppm", "webp", "npy", "lzw tiff"):
        (tmp_path / "file").write_bytes(KINDS[kind][0])
        assert decoding.read_file(str(tmp_path / "file")) == KINDS[kind][0]


@pytest.mark.parametrize(
    ("kind", "module", "package"), [("dicom", "pydicom", "pydicom"), ("heic", "pillow_heif", "pillow-heif")]
)
def test_a_missing_library_names_its_install_command(kind, module, package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "scan").write_bytes(KINDS[kind][0])
    with pytest.raises(UserError, match=f"pip install .*{package}"):
        measure(open_data([tmp_path]).all, 0)
    for name in "abcdefgh":
        tifffile.imwrite(tmp_path / f"{name}.tif", RGB)
    [note] = measure(open_data([tmp_path]).all, 0).notes
    assert re.search(f"1 of 9 .*scan.*pip install .*{package}.*skipped", note)


def exhaust_opencv(*_):
    cv2.resize(RGB, (2**30, 2**30))


def test_running_out_of_memory_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(cv2, "imdecode", exhaust_opencv)
    with pytest.raises(Unreadable, match="not enough memory"):
        decode(KINDS["png"][0])


def exhaust_numpy(_):
    np.zeros(2**60, np.uint8)


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("exhaust", [exhaust_opencv, exhaust_numpy])
def test_running_out_of_memory_in_the_loader_is_one_message(exhaust, processes):
    with contextlib.closing(Workers(exhaust, processes)) as workers, pytest.raises(UserError, match="Out of memory"):
        list(workers.map([0]))


def test_opencv_running_out_of_memory_elsewhere_is_one_message_and_its_other_errors_are_not_hidden():
    with pytest.raises(UserError, match="Out of memory"), explaining_out_of_memory(()):
        exhaust_opencv()
    with pytest.raises(cv2.error), explaining_out_of_memory(()):
        cv2.resize(RGB, (0, 0))
