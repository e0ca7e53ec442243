"""How quickly `label` answers, and how many labels a key gives. A simulated person asks the server as its page does.

    python benchmarks/labelling.py OUT [--images 50000] [--labelled 0 10000] [--screens 30] [--select 5000]
    python benchmarks/labelling.py OUT --data_path CLASS_FOLDERS [--flags --init_weight W --input_size N]

Without --data_path, the images are blends of the bundled ones, and their features the raw pixels: 2,352 numbers, more
than DINOv2-S has. The person knows each image's class by its folder, makes no mistake and needs no time, so the model
is always learning in the background. With --patient they wait for it, as the time to look would let it catch up.
"""

import argparse
import csv
import http.client
import json
import re
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
SCREEN = 24  # images


def blend_images(folder: Path, count: int) -> Path:
    """Each is three shifted images of one class, so that none is a copy of another."""
    if folder.exists():
        return folder
    with np.load(ROOT / "data/demo/fashion_mnist.npz") as arrays:
        images, labels = arrays["train_images"], arrays["train_labels"]
    rng = np.random.default_rng(0)
    for label in np.unique(labels):
        own = images[labels == label]
        (folder / f"class{label}").mkdir(parents=True)
        for number in range(count // len(np.unique(labels))):
            parts = [np.roll(image, rng.integers(-2, 3, 2), (0, 1)) for image in own[rng.integers(len(own), size=3)]]
            pixels = np.mean(parts, axis=0)[..., None] + rng.normal(0, 16, (28, 28, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"class{label}/{number}.png")
    return folder


def start_list(out: Path, data: Path, count: int) -> None:
    for path in out.parent.glob(f"{out.stem}*.*"):
        path.unlink()
    paths = sorted(data.absolute().glob("*/*"))
    drawn = [paths[row] for row in np.random.default_rng(0).permutation(len(paths))[:count]]
    with out.open("w", newline="") as file:
        rows = ([path, path.parent.name, "model" if place % 50 else "random"] for place, path in enumerate(drawn))
        csv.writer(file).writerows([["path", "label", "chosen"], *rows])


class Person:
    def __init__(self, port: int, token: str) -> None:
        self.port, self.token = port, token
        self.connection = http.client.HTTPConnection("127.0.0.1", port)
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.counts = Counter[str]()

    def ask(self, route: str, **body: Any) -> Any:
        method, content = ("POST", json.dumps(body)) if body else ("GET", None)
        self.connection.request(method, f"/{self.token}/{route}", content, {"Content-Type": "application/json"})
        response = self.connection.getresponse()
        answer = response.read()
        assert response.status == 200, answer
        return answer if route.startswith("image") else json.loads(answer)

    def label(self, tiles: list[dict[str, Any]], name: str) -> None:
        started = time.perf_counter()
        self.ask("label", images=[{"id": tile["id"], "label": ""} for tile in tiles], label=name)
        self.seconds["confirm"].append(time.perf_counter() - started)
        self.counts.update(keys=1, labels=len(tiles))

    def do_screen(self) -> None:
        """Of look-alikes, the commonest class is labelled and the others are left out, each by a click."""
        started = time.perf_counter()
        batch = self.ask("next", count=SCREEN)
        by_class = defaultdict(list)
        for tile in batch["tiles"]:
            self.ask(f"image/{tile['id']}/small")
            by_class[Path(tile["name"]).parent.name].append(tile)
        self.seconds["next images"].append(time.perf_counter() - started)
        if batch["kind"] == "random":
            for name, tiles in by_class.items():
                for tile in tiles:
                    self.label([tile], name)
        elif by_class:
            name = max(by_class, key=lambda name: len(by_class[name]))
            self.label(by_class[name], name)
            odd = len(batch["tiles"]) - len(by_class[name])
            self.counts.update(keys=odd + bool(odd), screens=1, shown=len(batch["tiles"]), odd=odd)
            self.counts.update(suggested=batch["suggestion"] is not None, right=batch["suggestion"] == name)


def command(name: str, data: Path, out: Path, flags: list[str]) -> subprocess.Popen[str]:
    words = [sys.executable, str(ROOT / "main.py"), name, "--data_path", str(data), "--out", str(out), *flags]
    return subprocess.Popen(words, stdout=subprocess.PIPE, text=True)


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status")
    if status.exists():
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) / 1024
    return psutil.Process(pid).memory_info().rss / 2**20


def measure_page(data: Path, out: Path, flags: list[str], screens: int, is_patient: bool) -> str:
    started = time.perf_counter()
    with command("label", data, out, flags) as server:
        try:
            assert server.stdout
            port, token = next(
                found for line in server.stdout if (found := re.search(r":(\d+)/(\S+)/$", line))
            ).groups()
            next(line for line in server.stdout if "is ready" in line)
            person, ready = Person(int(port), token), time.perf_counter() - started
            for _ in range(screens):
                person.do_screen()
                while is_patient and person.ask("state")["is_learning"]:
                    time.sleep(0.05)
            while (state := person.ask("state"))["is_learning"]:  # so that the peak of memory holds a whole lesson
                time.sleep(0.5)
            peak = peak_megabytes(server.pid)
        finally:
            server.kill()
    counts = person.counts
    times = [
        f"{name} {1000 * statistics.median(own):.0f} ms (at most {1000 * max(own):.0f}, of {len(own)})"
        for name, own in person.seconds.items()
    ]
    return (
        f"{state['images']:,} images: ready in {ready:.0f} s, {', '.join(times)}, peak memory {peak:,.0f} MB.\n"
        f"  {counts['labels']:,} labels of {len(state['classes'])} classes for {counts['keys']:,} keys and clicks. "
        f"{counts['odd']} of {counts['shown']} look-alikes were odd, and {counts['right']} of {counts['suggested']} "
        f"suggestions right, on {counts['screens']} screens. {' '.join(state['sentences'])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data_path", type=Path)
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--labelled", type=int, nargs="*", default=[0], help="rows in the list at the start")
    parser.add_argument("--screens", type=int, default=30)
    parser.add_argument("--patient", action="store_true")
    parser.add_argument("--select", type=int, help="also time select with this count")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=["--init_weight", "pixels"])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    data, out = args.data_path or blend_images(args.out / f"images{args.images}", args.images), args.out / "list.csv"
    for labelled in args.labelled:
        start_list(out, data, labelled)
        print(f"From {labelled:,} labels,", measure_page(data, out, args.flags, args.screens, args.patient), flush=True)
    if args.select:
        start_list(out, data, 0)
        started = time.perf_counter()
        command("select", data, out, ["--labels", str(out), "--count", str(args.select), *args.flags]).communicate()
        rows = len(out.read_text().splitlines()) - 1
        print(f"select added {rows:,} rows in {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
