"""Feeds damaged files to the readers of data sources: python benchmarks/fuzz_sources.py tar --seconds 600

Each input is a valid file with random changes. Opening it and reading its first images may succeed, or end in a
UserError or an unreadable image. Any other exception, or a case that takes over five seconds of CPU, is a failure, and
its input is kept.
"""

import argparse
import contextlib
import io
import json
import logging
import os
import random
import signal
import sys
import tarfile
import tempfile
import time
import traceback
import zipfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import checkout

checkout.register_package()

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.data.sources.opening import open_data

CASE_SECONDS = 5
NAMES = [f"{split}/{label}/{number}.png" for split in ("train", "val") for label in "aé" for number in range(2)]
PIECES = [
    *(bytes([byte]) for byte in b"\0\xff\x80\n\r\t\"',;| /\\.#{}[]:-0"),
    *(b"..", b"../", b"//", b"\xef\xbb\xbf", b"\xff\xfe", b"\xff" * 8, b"7" * 11, b"9" * 30, b"[" * 2000, b"1e999"),
    *(b".png", b".tar", b".zip", b"_mask", b"masks/", b"images/", b"test/", b"train", b"label", b"split", b"null"),
    *(b"\\ud800", b"\\u0000", b"file://%00", b"~", b"true", b"-1", b"metadata.csv", b"_B02", b"x" * 300),
]
PACKED = Path(__file__).resolve().parents[1] / "tests/fixtures/packed_v1"


def mutate(content: bytes, rng: random.Random) -> bytes:
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4, 16])):
        at, length, piece = rng.randrange(len(data) + 1), rng.choice([1, 2, 8, 64, 512]), rng.choice(PIECES)
        match rng.randrange(12):
            case 0 | 1 | 2:
                data[at : at + 1] = rng.randbytes(1)
            case 3 | 4 | 5:
                data[at : at + len(piece)] = piece
            case 6 | 7:
                data[at:at] = piece
            case 8:
                del data[at : at + length]
            case 9 | 10:
                start = rng.randrange(len(data) + 1)
                data[at:at] = data[start : start + length]
            case 11:
                del data[at:]
    return bytes(data)


def picture() -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8)).save(buffer, "PNG")
    return buffer.getvalue()


def members(rng: random.Random) -> dict[str, bytes]:
    """With odd names too, which reach the layout rules."""
    files = dict.fromkeys(rng.sample(NAMES, rng.randint(1, len(NAMES))), picture())
    extras = {"0.cls": b"1", "0.json": b'{"label": 2}', "0.png": picture(), "long/" * 30 + "0.png": picture()}
    extras["metadata.csv"] = mutate(b"file_name,label,split\n0.png,a,train\nval/a/0.png,b,val\n", rng)
    files |= dict(rng.sample(sorted(extras.items()), rng.randint(0, 2)))
    for name in rng.choices(NAMES, k=rng.choice([0, 2, 8])):
        files[mutate(name.encode(), rng).decode(errors="replace").replace("\0", "") or "x"] = picture()
    return files


def tar_bytes(files: dict[str, bytes], rng: random.Random) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        link = tarfile.TarInfo("link" + Path(name).suffix)
        link.type, link.linkname = tarfile.LNKTYPE, name
        archive.addfile(link)
    return buffer.getvalue().rstrip(b"\0") + bytes(1024)


def zip_bytes(files: dict[str, bytes], rng: random.Random) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", rng.choice([0, 0, 8, 8, 12, 14])) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_inner_archives(rng: random.Random) -> dict[str, bytes]:
    if rng.random() < 0.7:
        return members(rng)
    return {"a.tar": tar_bytes(members(rng), rng), "val.zip": zip_bytes(members(rng), rng)}


def tar_case(rng: random.Random) -> tuple[str, bytes]:
    """A changed header mostly gets a fitting checksum, or nothing behind that check would be reached."""
    data = bytearray(tar_bytes(with_inner_archives(rng), rng))
    headers = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    for at in rng.choices(headers, k=rng.randint(0, 3)):
        start, length = rng.choice([(0, 100), (124, 12), (156, 1), (157, 100), (345, 155), (512, 40)])
        start += at
        data[start : start + length] = mutate(bytes(data[start : start + length]), rng)[:length].ljust(length, b"\0")
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 156] = b"%06o\0 " % sum(data[at : at + 512])
    return "x.tar", mutate(bytes(data), rng) if rng.random() < 0.3 else bytes(data)


def zip_case(rng: random.Random) -> tuple[str, bytes]:
    return "x.zip", mutate(zip_bytes(with_inner_archives(rng), rng), rng)


def table_case(rng: random.Random) -> tuple[str, bytes]:
    ending = rng.choice([".png", ".png", ""])
    rows = [
        {"path": name.removesuffix(".png") + ending, "label": name.split("/")[1], "split": name.split("/")[0]}
        | {"mask": NAMES[0], "note": "a b"}
        for name in NAMES
    ]
    keys = ["path", *rng.sample(["label", "split", "mask", "note"], rng.randint(0, 4))]
    rng.shuffle(keys)
    separator = rng.choice([*",;\t| ", "json"])
    if separator == "json":
        lines = [json.dumps({key: row[key] for key in keys}) for row in rows]
    else:
        lines = [separator.join(keys)] * rng.randint(0, 1) + [separator.join(map(row.get, keys)) for row in rows]
    content = "\n".join(lines).encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "cp1252", "utf-16"]))
    return rng.choice(["list.csv", "list.csv", "metadata.csv"]), mutate(content, rng)


def parquet_case(rng: random.Random) -> tuple[str, bytes]:
    import pyarrow
    import pyarrow.parquet

    images = [{"bytes": rng.choice([picture()] * 5 + [None, b""]), "path": name} for name in members(rng)]
    values = rng.choice([[0, 1], [0, -1, 7, None], ["a", "b|c", None], [0.5, 1.0], [[0, 1], []], [{"x": 1}], [b"x"]])
    columns = {"image": images if rng.random() < 0.8 else [image["bytes"] for image in images]}
    for name in rng.sample(["label", "split", "path", "mask", "other"], rng.randint(0, 3)):
        columns[name] = images if name == "mask" else rng.choices(values, k=len(images))
    schema = json.dumps({"info": {"features": {"label": {"_type": "ClassLabel", "names": ["a", "b"]}}}}).encode()
    table = pyarrow.table(columns).replace_schema_metadata({"huggingface": rng.choice([schema, mutate(schema, rng)])})
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(table, buffer, row_group_size=3, store_schema=True)
    return "x.parquet", mutate(buffer.getvalue(), rng) if rng.random() < 0.6 else buffer.getvalue()


def index_case(rng: random.Random) -> tuple[str, bytes]:
    """With a checksum that fits, and mostly a header's length that does."""
    content = (PACKED / "index.diptych").read_bytes()
    end = 16 + int.from_bytes(content[12:16], "little")
    header, arrays = content[16:end], content[end:]
    if rng.random() < 0.4:
        arrays = mutate(arrays, rng)
    elif rng.random() < 0.5:
        header = mutate(header, rng)
    else:
        node = parsed = json.loads(header)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
                break
            node = node[key]
        node[key] = rng.choice(
            [None, -1, 0, 1, 3, 2**70, 0.5, "", "x", "|u1", "<i4", "<i8", "O", [], [1], {}, "masks."]
        )
        header = json.dumps(parsed).encode()
    header += b" " * (-len(header) % 8)
    body = len(header).to_bytes(4, "little") + header + arrays
    return "packed/index.diptych", content[:8] + zlib.crc32(body).to_bytes(4, "little") + body


CASES = {"tar": tar_case, "zip": zip_case, "table": table_case, "parquet": parquet_case, "index": index_case}


def try_case(file: Path, rng: random.Random) -> str:
    path = file.parent if file.name in ("index.diptych", "metadata.csv") else file
    options = rng.choice([{}, {}, {}, {"label_column": "label"}, {"group_column": "2"}])
    try:
        source = open_data([str(path)], **options).all
    except UserError:
        return "refused"
    for index in range(min(len(source), 12)):
        source.name(index)
        source.mask_name(index)
        with contextlib.suppress(Unreadable):
            source.read(index)
    return "read"


class Hang(BaseException):
    """No `except Exception` may swallow it."""


def raise_hang(*_: object) -> None:
    raise Hang


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=CASES)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGPROF, raise_hang)
    outcomes, places = Counter[str](), set[tuple[str, int | None]]()
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder, "data")
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        files = dict.fromkeys(NAMES, picture()) | {"packed/pixels.diptych": (PACKED / "pixels.diptych").read_bytes()}
        for name, content in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_bytes(content)
        deadline = time.monotonic() + args.seconds
        while time.monotonic() < deadline:
            seed = args.seed + outcomes.total()
            rng = random.Random(seed)
            name, content = CASES[args.reader](rng)
            (top / name).write_bytes(content)
            signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
            try:
                outcomes[try_case(top / name, rng)] += 1
            except (Exception, Hang) as error:
                outcomes["failed"] += 1
                frame = traceback.extract_tb(error.__traceback__)[-1]
                if (frame.filename, frame.lineno) not in places:
                    places.add((frame.filename, frame.lineno))
                    kept = Path(tempfile.mkdtemp(prefix="fuzz-"), Path(name).name)
                    kept.write_bytes(content)
                    print(f"Seed {seed}, kept as {kept}:\n{traceback.format_exc(-4)}", flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
            (top / name).unlink()
    print(f"{args.reader}: {dict(outcomes)}, in {time.process_time():.0f} s of CPU")
    sys.exit(bool(outcomes["failed"]))


if __name__ == "__main__":
    main()
