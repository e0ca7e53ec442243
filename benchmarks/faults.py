"""Interrupt a two-rank torchrun at random, again and again, and compare its end with an unbroken run's.

    python benchmarks/faults.py [--faults 200] [--only moco segment ...]

The faults are spread over a run of each method and task. SIGKILL or SIGTERM goes to a rank, a loader process, the
launcher, or all of them. A third of the faults wait until a checkpoint is being written. torchrun may restart the ranks
itself; whenever it exits, the same command is run again.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import drawn_images
import measure
import psutil

from diptych.models.methods import METHODS

FLAGS = "--model ws_mini4 --input_size 16 --bs 8 --log_every 1 --save_every 3 --eval_every 20"
SMALL_VIT = "vit_tiny_patch16_224,embed_dim=24,depth=2,patch_size=4"
RUNS = (*METHODS, "finetune", "segment")
STEPS_PER_FAULT = 16
PATIENCE = 180.0  # seconds
KINDS = list(itertools.product((signal.SIGKILL, signal.SIGTERM), ("rank", "worker", "launcher", "everyone")))


def processes_of(folder: Path) -> list[psutil.Process]:
    """Those whose command line names this run folder, orphans included."""
    found = psutil.process_iter(["cmdline", "status"])
    return [p for p in found if str(folder) in (p.info["cmdline"] or []) and p.info["status"] != psutil.STATUS_ZOMBIE]


def wait_until(condition: Callable[[], object], what: str, pause: float = 0.01) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}.")
        time.sleep(pause)


def command_words(name: str, classes: Path, masked: Path) -> list[str]:
    if name in ("finetune", "segment"):
        data = masked if name == "segment" else classes
        return [name, *FLAGS.split(), "--data_path", str(data), "--init_weight", "random", "--val_fraction", "0.2"]
    teacher = classes.with_name("teacher")
    if name == "distill":
        measure.run(*measure.MAIN, *FLAGS.split(), "--data_path", classes, "--max_steps", 4, "--exp_dir", teacher)
    needs = {"mae": ["--model", SMALL_VIT], "distill": ["--teacher", str(teacher)]}
    return [*FLAGS.split(), "--data_path", str(classes), "--method", name, *needs.get(name, [])]


class Run:
    def __init__(self, folder: Path, steps: int, words: list[str]) -> None:
        self.folder = folder
        self.command = [*measure.torchrun(2, "--max-restarts", 2), *words, "--exp_dir", str(folder)]
        self.command += ["--max_steps", str(steps), "--dataloader_workers", "1"]
        self.launch()

    def launch(self) -> None:
        environment = os.environ | {"TMPDIR": str(self.folder.parent)}  # for what a killed torchrun leaves there
        with open(self.folder.with_suffix(".log"), "a") as log:
            self.launcher = subprocess.Popen(self.command, stdout=log, stderr=log, env=environment)

    def family(self) -> tuple[list[psutil.Process], list[psutil.Process]]:
        """The live ranks and their loader processes. Launches again if torchrun has given up."""
        if self.launcher.poll() == 0:
            raise SystemExit("The run finished before all faults were dealt.")
        if self.launcher.returncode is not None:
            self.launch()
        with contextlib.suppress(psutil.Error):
            ranks = psutil.Process(self.launcher.pid).children()
            return ranks, [worker for rank in ranks for worker in rank.children()]
        return [], []

    def rows(self) -> int:
        return (self.folder / "metrics.jsonl").read_bytes().count(b"\n")

    def interrupt(self, number: int, target: str, during_save: bool, rng: random.Random) -> bool:
        """Returns whether a checkpoint was half written at that moment."""
        wait_until(lambda: len(self.family()[1]) >= 2, "training to start")
        ranks, workers = self.family()
        partial = self.folder / ".checkpoint.pth.partial"
        goal = self.rows() + rng.randrange(1, 7)
        wait_until(lambda: self.rows() >= goal, "some steps")
        time.sleep(rng.uniform(0, 0.05))
        if during_save:
            wait_until(partial.exists, "a save", pause=0.0005)
        saving, launcher = partial.exists(), psutil.Process(self.launcher.pid)
        victims = {"rank": [rng.choice(ranks)], "worker": [rng.choice(workers)], "launcher": [launcher]}
        for victim in victims.get(target, [*ranks, *workers, launcher]):
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
        if (number, target) != (signal.SIGTERM, "worker"):  # which they ignore, so that their rank can save
            wait_until(lambda: not set(ranks) & set(processes_of(self.folder)), "the ranks to end", pause=0.1)
        if target in ("launcher", "everyone"):
            self.launcher.wait(PATIENCE)
        return saving

    def finish(self) -> None:
        for _ in range(2):  # the last fault may have ended this launch
            if self.launcher.wait() == 0:
                return
            self.launch()
        raise SystemExit(self.folder.with_suffix(".log").read_text()[-3000:])


def break_run(top: Path, words: list[str], faults: int, rng: random.Random) -> Counter[str]:
    """Counts the signals by their kind, and those that met a save."""
    whole, broken, steps = top / "whole", top / "broken", STEPS_PER_FAULT * (faults + 2)
    dealt: Counter[str] = Counter()
    in_saves = 0
    top.mkdir()
    try:
        Run(whole, steps, words).finish()
        run, kinds = Run(broken, steps, words), itertools.cycle(rng.sample(KINDS, len(KINDS)))
        while (count := dealt.total() - dealt["SIGTERM to worker"]) < faults:
            number, target = next(kinds)
            in_saves += run.interrupt(number, target, count % 3 == 0, rng)
            dealt[f"{number.name} to {target}"] += 1
        run.finish()
        left = processes_of(broken) + list(broken.glob(".*partial"))
    finally:
        for process in processes_of(whole) + processes_of(broken):
            process.kill()
    if left:
        raise SystemExit(f"Left behind: {left}")
    measure.require_same_run(whole, broken)
    return dealt + Counter({"while a checkpoint was being written": in_saves})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="that end a launch; ignored signals come on top")
    parser.add_argument("--only", nargs="+", default=RUNS, choices=RUNS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, dealt = random.Random(args.seed), Counter()
    shares = Counter(itertools.islice(itertools.cycle(args.only), args.faults))
    with tempfile.TemporaryDirectory() as temporary:
        data = drawn_images.draw(Path(temporary), 100, 32)
        for name, faults in shares.items():
            dealt += break_run(Path(temporary, name), command_words(name, *data), faults, rng)
            print(f"{name}, {faults} faults: the same bits and logged losses, and nothing left behind.", flush=True)
    print(dict(dealt))


if __name__ == "__main__":
    main()
