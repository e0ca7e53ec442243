"""Real processes for the tests. They fork from a server that has done the slow imports once."""

import gc
import json
import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
runpy.run_path(str(ROOT / "checkout.py"))["register_package"]()
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing lightly asks its server for the latest version
os.environ["PYTHONPATH"] = str(ROOT / "tests")  # for the fork server's imports
if not os.environ.get("DIPTYCH_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"  # also for commands called in this process: tests run side by side
torch.set_num_threads(1)
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["preloaded"])
TINY = ("--model", "ws_mini4", "--input_size", 16, "--bs", 8, "--bn_group_size", 2, "--log_every", 1)
TINY_VIT = "vit_tiny_patch16_224,embed_dim=24,depth=2,patch_size=4"


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def slow_except(cases, *quick):
    """Parameters of which `make test` runs the `quick` ones, and `make test-all` the others too."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def pytest_collection_finish():
    gc.freeze()  # the imports' million objects need no collecting


@dataclass
class Result:
    code: int
    output: str  # stdout and stderr of all ranks


def _rank(target, args, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.exit(target(*args))


class Launch:
    """`target(*args)` on some ranks, with the environment that torchrun gives them."""

    def __init__(self, target, args, ranks=1):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self.processes = []
        for rank in range(ranks):
            group = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
            environment = dict(os.environ) | {name: str(value) for name, value in group.items()}
            self.processes.append(FORK.Process(target=_rank, args=(target, args, environment, self.log.name)))
            self.processes[-1].start()

    def wait(self, seconds=180):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        with self.log:
            output = self.log.read()
        assert not hung, f"a rank hung:\n{output}"
        return Result(next((process.exitcode for process in self.processes if process.exitcode), 0), output)


def _main(argv, before=None):
    """Drawing the charts would be a third of a tiny run's time, so a forked command does it only on request."""
    from diptych.__main__ import main
    from diptych.engine.report import charts

    if not os.environ.get("DIPTYCH_TEST_CHARTS"):
        charts._render = lambda draw, x_label: "<svg></svg>"
    if before:
        before()
    return main(argv)


def start_main(*args, ranks=1, before=None):
    """`before` is a module-level function that each rank calls first, to plant a fault."""
    return Launch(_main, ([str(arg) for arg in args], before), ranks)


def run_main(*args, ranks=1, check=True, before=None):
    result = start_main(*args, ranks=ranks, before=before).wait()
    assert not check or result.code == 0, result.output
    return result


def refused(*args, **options):
    """The output of a command that must fail cleanly."""
    result = run_main(*args, check=False, **options)
    assert result.code != 0 and "Traceback" not in result.output, result.output
    return result.output


def _call(function, args, folder):
    from diptych import dist

    dist.initialize(timeout=120)
    Path(folder, str(dist.get_rank())).write_bytes(pickle.dumps(function(*args)))
    dist.barrier()
    dist.finalize()


def run_ranks(function, ranks, *args):
    """Call a module-level function on each of `ranks` joined processes, and return their results."""
    with tempfile.TemporaryDirectory() as folder:
        result = Launch(_call, (function, args, folder), ranks).wait()
        assert result.code == 0, result.output
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def make_images(folder, count=12, size=16, classes=("a", "b"), seed=0):
    """`count` noisy PNGs for each class, which differ in the direction of their stripes. No classes: a flat folder."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:size, :size]
    for label, name in enumerate(classes or [""]):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        angle = np.pi * label / max(1, len(classes or ()))
        for i in range(count):
            stripes = np.sin(1.2 * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(0, 6.28))
            pixels = 70 * stripes[..., None] + rng.uniform(90, 165, 3) + rng.normal(0, 12, (size, size, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(Path(folder, name, f"{i:03}.png"))
    return Path(folder)


def write_list(path, images, chosen=lambda number: ""):
    """As select's, with each image's folder as its label."""
    rows = (f"{image},{image.parent.name},{chosen(number)}" for number, image in enumerate(images))
    path.write_text("\n".join(["path,label,chosen", *rows]))
    return path


def draw_boxes(rng, shape=(24, 32), boxes=1):
    """Red and blue boxes on noise, and their classes: 1, 2, and 0 for the rest."""
    classes = np.zeros(shape, np.uint8)
    for label in (1, 2) * boxes:
        top, left = (rng.integers(side - 9) for side in shape)
        classes[top : top + 10, left : left + 10] = label
    colours = np.array([(110, 110, 110), (210, 60, 60), (60, 60, 210)])
    return (colours[classes] + rng.normal(0, 12, (*shape, 3))).clip(0, 255).astype(np.uint8), classes


def make_masked(
    folder, count=12, to_mask=Image.fromarray, mask_name="masks/{}.png", image_name="images/{}.png", seed=0
):
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels, classes = draw_boxes(rng)
        for name, image in ((image_name, Image.fromarray(pixels)), (mask_name, to_mask(classes))):
            path = Path(folder, name.format(f"{number:03}"))
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
    return Path(folder)


def make_measured(folder, count, columns, seed=0, name="metadata.csv"):
    """Images that may be red, striped, both or neither, and whose brightness is their weight and their grade."""
    rng = np.random.default_rng(seed)
    Path(folder, "images").mkdir(parents=True, exist_ok=True)
    lines = [",".join(["path", *columns])]
    for number in range(count):
        red, striped, weight = number % 2, number // 2 % 2, rng.uniform(0, 1)
        pixels = 50 + 110 * weight + red * np.array([50, -25, -25]) + rng.normal(0, 8, (16, 16, 3))
        pixels += striped * 30 * np.sin(1.2 * np.arange(16) + rng.uniform(0, 6.28))[:, None]
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(Path(folder, f"images/{number:03}.png"))
        cells = {"red": red, "striped": striped, "weight": f"{weight:.3f}", "grade": int(4 * weight)}
        cells["tags"] = "|".join(["red"] * red + ["striped"] * striped) or "none"
        lines.append(",".join([f"images/{number:03}.png", *(str(cells[column]) for column in columns)]))
    Path(folder, name).write_text("\n".join(lines) + "\n")
    return Path(folder)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """44 training and 12 validation images in two classes."""
    folder = tmp_path_factory.mktemp("images")
    make_images(folder / "train", 22)
    make_images(folder / "val", 6, seed=1)
    return folder


@pytest.fixture(scope="session")
def teacher(images, tmp_path_factory):
    """A tiny run, at another size than TINY's."""
    folder = tmp_path_factory.mktemp("teacher")
    run_main(*TINY, "--input_size", 20, "--data_path", images, "--max_steps", 4, "--exp_dir", folder)
    return folder


def method_flags(words, teacher):
    """For a method's name and any further flags: all that a TINY run of it needs."""
    name, *others = words.split()
    needs_vit = name == "mae" or "--ibot" in others
    return (
        "--method",
        name,
        *others,
        *("--model", TINY_VIT) * needs_vit,
        *("--teacher", teacher) * (name == "distill"),
    )


def resolved(**flags):
    """A tiny run's settings, without any data to resolve them from."""
    from diptych.configs.settings import Settings, UserFlags
    from diptych.data.views.params import PRESETS

    values = {"model": "ws_mini4", "stem": "standard", "features": "last", "dp": 0, "bn_group_size": 2}
    values |= {"input_size": 16, "channels": 3, "mean": [0.5] * 3, "std": [0.25] * 3}
    values |= {"views": "photos", "large_views": 2, "small_views": 0, "views_on": "loader", **PRESETS["photos"]}
    values |= {"bs": 8, "ep": 1, "max_steps": 8, "wp_ep": 0, "base_lr": 0.1, "wd": 0, "opt": "adamw"}
    values |= {"eval_every": 0, "eval_images": 5000, "log_every": 1}
    return Settings.from_values(UserFlags(values | flags))


def monitor_of(data, **flags):
    """What scores a run on the images in this folder."""
    from diptych.engine.tasks import get_task

    settings = resolved(data_path=data, **flags)
    task = get_task(settings.run.method)
    task.open_splits(settings.data, seed=0)
    return task.build_monitor(settings)


def score(monitor, encoder, step, head=None):
    return monitor.score_run(torch.nn.ModuleDict({"encoder": encoder, "head": head}), step)


def rows(run, key="loss"):
    """The rows of a run's metrics.jsonl that have `key`."""
    return [row for line in Path(run, "metrics.jsonl").read_text().splitlines() if key in (row := json.loads(line))]


def losses(run):
    return [(row["step"], row["loss"]) for row in rows(run)]


def checkpoint(run):
    return torch.load(Path(run, "checkpoint.pth"), weights_only=True)


def assert_same_run(first, second, tolerance=0.0):
    """The same logged losses, weights, statistics and optimizer state; with no tolerance, the same bits."""
    assert losses(first), "nothing was logged"
    logged = (np.array(losses(run), float) for run in (first, second))  # a skipped step has None
    np.testing.assert_allclose(*logged, rtol=0, atol=tolerance)
    one, other = checkpoint(first), checkpoint(second)
    torch.testing.assert_close(one["module"], other["module"], rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(one["optimizer"]["state"], other["optimizer"]["state"], rtol=tolerance, atol=tolerance)


@pytest.fixture(autouse=True, scope="session")
def decoding_as_in_a_command():
    from diptych.data.decoding.libraries import configured_for_decoding

    with configured_for_decoding():
        yield
