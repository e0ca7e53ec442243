"""Feeds damaged files to the decoders. Each must give pixels or a reason, quickly and within a memory cap.

    python benchmarks/fuzz_decoding.py --minutes 10 jpeg png tiff dicom other

A finding is an exception, a crash, a hang, a warning, exhausted memory, or pixels that the model could not take.
Its input is saved under --out, and the exit status is 1 if there was any. It needs Linux.
"""

import argparse
import contextlib
import multiprocessing
import random
import re
import resource
import struct
import sys
import time
import traceback
import warnings
import zlib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests/data/decoding")]
import checkout

checkout.register_package()

import numpy as np
import psutil
from image_kinds import KINDS

from diptych.data.decoding.decode import decode
from diptych.data.decoding.formats import Unreadable, identify
from diptych.data.decoding.libraries import configured_for_decoding
from diptych.data.decoding.readings import other_readings
from diptych.data.pixels import PixelFormat

TARGETS = ("jpeg", "png", "tiff", "dicom", "other")
HANG_SECONDS = 10  # of processor time for one file, so that a busy machine does not look like a hang
SPARE_MEMORY = 3 * 10**9
EDGES = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 32, 64, 127, 128, 255, 256, 1024, 20000, 32767, 65535, 2**31, 2**32 - 1)


def seeds_of(target: str) -> list[bytes]:
    def target_of(content: bytes) -> str:
        kind = str(identify(content)).lower()
        return kind if kind in TARGETS else "other"

    return [content for content, _, _ in KINDS.values() if target_of(content) == target]


def make_case(seeds: list[bytes], seed: int, number: int) -> bytes:
    """A function of its arguments, so that the input of a process that crashed can be made again."""
    rng = random.Random(f"{seed} {number}")
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.choice((1, 1, 2, 3, 6))):
        if len(data) > 16:
            rng.choice(MUTATIONS)(data, rng, seeds)
    if data.startswith(b"\x89PNG") and rng.random() < 0.8:
        repair_png_checksums(data)
    return bytes(data)


def pick_place(data: bytearray, rng: random.Random) -> int:
    """Mostly near either end, where headers are."""
    distance = int(rng.random() ** 3 * (len(data) - 4))
    return distance if rng.random() < 0.75 else len(data) - 4 - distance


def set_byte(data: bytearray, rng: random.Random, seeds: list[bytes]) -> None:
    data[pick_place(data, rng)] = rng.randrange(256)


def set_number(data: bytearray, rng: random.Random, seeds: list[bytes]) -> None:
    size, at = rng.choice((1, 2, 4)), pick_place(data, rng)
    data[at : at + size] = (rng.choice(EDGES) % 256**size).to_bytes(size, rng.choice(("little", "big")))


def splice(data: bytearray, rng: random.Random, seeds: list[bytes]) -> None:
    other, at = bytearray(rng.choice(seeds)), pick_place(data, rng)
    start = pick_place(other, rng)
    data[at : at + rng.choice((0, 4, 12, 100, len(data)))] = other[start : start + rng.choice((0, 4, 12, 100))]


def set_field(data: bytearray, rng: random.Random, seeds: list[bytes]) -> None:
    """Change a value and keep the structure: a TIFF tag, a DICOM image attribute, or a number in a description."""
    fields = rb"(?<=[\x00-\x60]\x01[\x03\x04]\0\x01\0\0\0)..|(?<=\x28\0..US\x02\0)..|(?<=[=\[ \"])\d+"
    if found := list(re.finditer(fields, bytes(data), re.DOTALL)):
        field, value = rng.choice(found), rng.choice(EDGES)
        size = len(field[0])
        data[field.start() : field.end()] = (
            str(value).zfill(size)[:size].encode() if field[0].isdigit() else struct.pack("<H", value % 2**16)
        )


MUTATIONS = (set_byte, set_number, set_number, splice, set_field, set_field)


def repair_png_checksums(data: bytearray) -> None:
    at = 8
    while at + 12 <= len(data) and (end := at + 8 + int.from_bytes(data[at : at + 4])) + 4 <= len(data):
        data[end : end + 4] = zlib.crc32(data[at + 4 : end]).to_bytes(4)
        at = end + 4


def try_case(data: bytes) -> bool:
    """Whether the file was read. Every reading that it offers must be fit for the model."""
    try:
        raw_hwc = decode(data, 16)
    except Unreadable as error:
        assert str(error) and "not enough memory" not in str(error), error
        return False
    assert raw_hwc.ndim == 3 and raw_hwc.size and raw_hwc.dtype in (np.uint8, np.uint16, np.int16, np.float32)
    for channels in {raw_hwc.shape[2], *other_readings(raw_hwc)}:
        with contextlib.suppress(Unreadable):
            image_hwc = PixelFormat(channels, None).convert(raw_hwc)
            assert image_hwc.shape[2] == channels
            assert image_hwc.dtype == np.uint8 or 0 <= image_hwc.min() <= image_hwc.max() <= 1.001
    return True


def work(seeds: list[bytes], seed: int, number: Any, read: Any) -> None:
    """Runs in a child, from case `number` on, until a finding ends it."""
    limit = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    warnings.simplefilter("error")
    with configured_for_decoding():
        while True:
            try:
                read.value += try_case(make_case(seeds, seed, number.value))
            except Exception:
                traceback.print_exc(limit=-2)
                sys.exit(1)
            number.value += 1


def fuzz(target: str, minutes: float, seed: int, out: Path) -> int:
    seeds, context = seeds_of(target), multiprocessing.get_context("fork")
    number, read = context.RawValue("q", 0), context.RawValue("q", 0)
    findings, deadline = 0, time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        child = context.Process(target=work, args=(seeds, seed, number, read), daemon=True)
        child.start()
        if finding := watch(child, number, deadline):
            findings += 1
            out.mkdir(parents=True, exist_ok=True)
            path = out / f"{target}-{seed}-{number.value}"
            path.write_bytes(make_case(seeds, seed, number.value))
            print(f"{path}: {finding}", flush=True)
            number.value += 1
    print(
        f"{target}: {number.value:,} files in {minutes:g} minutes, {read.value:,} read, {findings} findings", flush=True
    )
    return findings


def watch(child: Any, number: Any, deadline: float) -> str | None:
    """Wait for a finding or the deadline, and end the child."""
    process, case, case_started, finding = psutil.Process(child.pid), -1, 0.0, None
    while finding is None and time.monotonic() < deadline:
        seconds = sum(process.cpu_times()[:2])
        if number.value != case:
            case, case_started = number.value, seconds
        elif seconds - case_started > HANG_SECONDS:
            finding = "hang"
        child.join(0.5)
        if child.exitcode is not None:
            finding = f"exit status {child.exitcode}"
    child.kill()
    child.join()
    return finding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=10, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/fuzz")
    args = parser.parse_args()
    findings = sum(fuzz(target, args.minutes, args.seed, args.out) for target in args.targets)
    sys.exit(1 if findings else 0)


if __name__ == "__main__":
    main()
