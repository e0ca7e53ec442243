"""Interrupt a two-rank torchrun at random, again and again, and compare its end with an unbroken run's.

    python benchmarks/faults.py [--faults 200] [--only moco segment ...]

The faults are spread over a run of each method and task. SIGKILL or SIGTERM goes to a rank, a loader process, the
launcher, or all of them. A third of the faults wait until a checkpoint is being written. torchrun may restart the ranks
itself; whenever it exits, the same command is run again.

`auto` plans by the clock, so no two searches are alike. It must keep all that it had found before each fault, and each
network that it trained must have the bits of its printed plain command, run unbroken.
"""

import argparse
import contextlib
import itertools
import os
import random
import shlex
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import drawn_images
import measure
import psutil

from diptych.engine.auto.runs import plain_command
from diptych.engine.store.run.checkpoint import NEWEST, load_checkpoint
from diptych.engine.store.run.search_file import read_search
from diptych.models.methods import METHODS

FLAGS = "--model ws_mini4 --input_size 16 --bs 8 --log_every 1 --save_every 3 --eval_every 20"
SMALL_VIT = "vit_tiny_patch16_224,embed_dim=24,depth=2,patch_size=4"
RUNS = (*METHODS, "finetune", "segment", "auto")
STEPS_PER_FAULT = 16
START_UP_SECONDS = 8.0
SECONDS_PER_FAULT = 8  # of a search's budget
LEAST_BUDGET_SECONDS = 120  # with less, a search trains only one network
PATIENCE = 180.0  # seconds
KINDS = list(itertools.product((signal.SIGKILL, signal.SIGTERM), ("rank", "worker", "launcher", "everyone")))
MET_A_SAVE = "while a file was being saved"
Family = tuple[list[psutil.Process], list[psutil.Process]]
Kinds = Iterator[tuple[signal.Signals, str]]


class FinishedEarly(Exception):
    """The run finished while a fault was waiting for its moment."""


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
    if name in ("distill", "auto"):
        flags = (*FLAGS.split(), "--input_size", 32, "--data_path", classes, "--max_steps", 4)
        measure.run(*measure.MAIN, *flags, "--exp_dir", teacher)
    if name == "auto":
        return [name, "--data_path", str(classes), "--eval_path", str(classes), "--init_weight", str(teacher)]
    needs = {"mae": ["--model", SMALL_VIT], "distill": ["--teacher", str(teacher)]}
    return [*FLAGS.split(), "--data_path", str(classes), "--method", name, *needs.get(name, [])]


class Run:
    def __init__(self, folder: Path, words: list[str]) -> None:
        self.folder = folder
        self.command = [*measure.torchrun(2, "--max-restarts", 2), *words, "--exp_dir", str(folder)]
        self.command += ["--dataloader_workers", "1"]
        self.launch()

    def launch(self) -> None:
        environment = os.environ | {"TMPDIR": str(self.folder.parent)}  # for what a killed torchrun leaves there
        environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(self.folder.parent / "no downloads")}
        with open(self.folder.with_suffix(".log"), "a") as log:
            self.launcher = subprocess.Popen(self.command, stdout=log, stderr=log, env=environment)

    def family(self) -> Family:
        """The live ranks and their loader processes. Launches again if torchrun has given up."""
        if self.launcher.poll() == 0:
            raise FinishedEarly
        if self.launcher.returncode is not None:
            self.launch()
        with contextlib.suppress(psutil.Error):
            ranks = psutil.Process(self.launcher.pid).children()
            return ranks, [worker for rank in ranks for worker in rank.children()]
        return [], []

    def rows(self) -> int:
        return (self.folder / "metrics.jsonl").read_bytes().count(b"\n")

    def wait_for_moment(self, target: str, during_save: bool, rng: random.Random) -> Family:
        wait_until(lambda: len(self.family()[1]) >= 2, "training to start")
        family = self.family()
        goal = self.rows() + rng.randrange(1, 7)
        wait_until(lambda: self.rows() >= goal, "some steps")
        time.sleep(rng.uniform(0, 0.05))
        if during_save:
            wait_until(self.is_saving, "a save", pause=0.0005)
        return family

    def is_saving(self) -> bool:
        return any(self.folder.glob(f".{NEWEST}.*partial"))

    def interrupt(self, number: int, target: str, during_save: bool, rng: random.Random) -> bool:
        """Returns whether a checkpoint was half written at that moment."""
        ranks, workers = self.wait_for_moment(target, during_save, rng)
        saving, launcher = self.is_saving(), psutil.Process(self.launcher.pid)
        victims = {"rank": [rng.choice(ranks)], "worker": rng.sample(workers, bool(workers)), "launcher": [launcher]}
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


class Search(Run):
    """A fault may meet it at any stage. `found` is what it has saved so far, and must never shrink."""

    def __init__(self, folder: Path, words: list[str]) -> None:
        self.found: dict[str, int] = {}
        super().__init__(folder, words)

    def wait_for_moment(self, target: str, during_save: bool, rng: random.Random) -> Family:
        self.check_nothing_is_lost()
        wait_until(self.has_resumed, "the search to start")
        deadline = time.monotonic() + rng.uniform(0, SECONDS_PER_FAULT)
        wait_until(lambda: time.monotonic() > deadline or (during_save and self.is_saving()), "a save", pause=0.0005)
        wait_until(lambda: self.family()[target == "worker"], f"a {target}")
        self.check_nothing_is_lost()
        return self.family()

    def has_resumed(self) -> bool:
        ranks, _ = self.family()
        with contextlib.suppress(psutil.Error):
            return any(file.path == str(self.folder / ".lock") for rank in ranks for file in rank.open_files())
        return False

    def is_saving(self) -> bool:
        return any(self.folder.glob(".*partial")) or any(self.folder.glob("*/.*partial"))

    def check_nothing_is_lost(self) -> None:
        if not (search := read_search(self.folder)):
            found = {}
        else:
            found = {candidate.name: 1 for candidate in search.candidates} | {"seconds": int(search.seconds)}
            for name, training in search.trainings.items():
                found[f"{name}, planned for {training.flags['max_steps']} steps"] = int(training.state != "running")
                if (self.folder / name / NEWEST).exists():
                    found[f"{name}, saved step"] = load_checkpoint(self.folder / name / NEWEST).step
        if lost := [name for name, count in self.found.items() if found.get(name, -1) < count]:
            raise SystemExit(f"The search lost: {lost}")
        self.found = found

    def repeat_its_runs(self) -> None:
        self.check_nothing_is_lost()
        search = read_search(self.folder)
        if not search.finished or not search.trainings:
            raise SystemExit("The search is not finished, or trained nothing.")
        measure.run(*measure.MAIN, "knn", "--data_path", *search.given["data_path"], "--init_weight", self.folder)
        for name, training in search.trainings.items():
            last_step = load_checkpoint(self.folder / name / NEWEST).step
            _, *words = shlex.split(plain_command(training.flags | {"stop_after_steps": last_step}))
            Run(self.folder.with_name(name), words).finish()
            measure.require_same_run(self.folder.with_name(name), self.folder / name)


def count_faults(dealt: Counter[str]) -> int:
    """The signals that ended a launch."""
    return dealt.total() - dealt["SIGTERM to worker"] - dealt[MET_A_SAVE]


def deal(run: Run, faults: int, kinds: Kinds, rng: random.Random) -> Counter[str]:
    """Counts the signals by their kind, and those that met a save. The run then finishes, if it has not done so."""
    dealt: Counter[str] = Counter()
    with contextlib.suppress(FinishedEarly):
        while count_faults(dealt) < faults:
            number, target = next(kinds)
            dealt[MET_A_SAVE] += run.interrupt(number, target, count_faults(dealt) % 3 == 0, rng)
            dealt[f"{number.name} to {target}"] += 1
    run.finish()
    if left := processes_of(run.folder) + list(run.folder.rglob(".*partial")):
        raise SystemExit(f"Left behind: {left}")
    return dealt


def break_run(top: Path, words: list[str], faults: int, kinds: Kinds, rng: random.Random) -> Counter[str]:
    words = [*words, "--max_steps", str(STEPS_PER_FAULT * (faults + 2))]
    Run(top / "whole", words).finish()
    dealt = deal(Run(top / "broken", words), faults, kinds, rng)
    if count_faults(dealt) < faults:
        raise SystemExit("The run finished before all faults were dealt.")
    measure.require_same_run(top / "whole", top / "broken")
    return dealt


def break_searches(top: Path, words: list[str], faults: int, kinds: Kinds, rng: random.Random) -> Counter[str]:
    """A search may finish before it has met all its faults. A new one then takes the rest."""
    dealt: Counter[str] = Counter()
    while left := faults - count_faults(dealt):
        minutes = max(LEAST_BUDGET_SECONDS, (START_UP_SECONDS + SECONDS_PER_FAULT) * left) / 60
        search = Search(Path(tempfile.mkdtemp(dir=top), "broken"), [*words, "--budget_minutes", str(minutes)])
        more = deal(search, left, kinds, rng)
        if not count_faults(more):
            raise SystemExit("A search finished before it met any fault.")
        search.repeat_its_runs()
        dealt += more
    return dealt


def break_command(top: Path, words: list[str], faults: int, rng: random.Random) -> Counter[str]:
    kinds = itertools.cycle(rng.sample(KINDS, len(KINDS)))
    top.mkdir()
    try:
        return (break_searches if words[0] == "auto" else break_run)(top, words, faults, kinds, rng)
    finally:
        for log in top.rglob("*.log"):  # each run has one beside its folder
            for process in processes_of(log.with_suffix("")):
                process.kill()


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
            dealt += break_command(Path(temporary, name), command_words(name, *data), faults, rng)
            print(f"{name}, {faults} faults: the same bits and logged losses, and nothing left behind.", flush=True)
    print(dict(dealt))


if __name__ == "__main__":
    main()
