"""Damage, full disks, second launches, signals, lost ranks and NaN."""

import os
import random
import resource
import shutil
import signal
import time
from functools import partial

import psutil
import pytest
import torch

from conftest import TINY, assert_same_run, checkpoint, losses, refused, rows, run_main, start_main
from diptych import dist
from diptych.engine.store.run.checkpoint import DamagedCheckpoint, read_checkpoint
from diptych.engine.training.step import Stepper
from diptych.models.methods.moco import MoCo
from diptych.utils import peers


@pytest.fixture(scope="module")
def base(images):
    return (*TINY, "--data_path", images, "--max_steps", 8, "--save_every", 2)


@pytest.fixture(scope="module")
def stored(base, tmp_path_factory):
    """An unbroken run, and one stopped at step 4, on one rank and on two."""
    folder = tmp_path_factory.mktemp("stored")
    for ranks in (1, 2):
        run_main(*base, "--exp_dir", folder / f"whole{ranks}", ranks=ranks)
    run_main(*base, "--exp_dir", folder / "half", "--stop_after_steps", 4)
    return folder


@pytest.fixture
def half(stored, tmp_path):
    return shutil.copytree(stored / "half", tmp_path / "run")


def leftovers(folder):
    return list(folder.glob(".*partial"))


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_checkpoint_gives_way_to_the_previous_one(damage, half, stored):
    content = bytearray((half / "checkpoint.pth").read_bytes())
    content[content.index(checkpoint(half)["module"]["queue"].numpy().tobytes()) + 5] ^= 1
    (half / "checkpoint.pth").write_bytes(content[: {"cut": len(content) // 2, "flipped": None, "empty": 0}[damage]])
    assert "Using the previous checkpoint" in run_main("--exp_dir", half, "--stop_after_steps", 5).output
    assert read_checkpoint(half / "checkpoint.prev.pth")["step"] < 5
    run_main("--exp_dir", half)
    assert_same_run(half, stored / "whole1")


def test_no_flipped_bit_changes_what_is_loaded(half):
    path, rng = half / "checkpoint.pth", random.Random(0)
    content, expected, caught = path.read_bytes(), checkpoint(half)["module"], 0
    for _ in range(60):
        altered = bytearray(content)
        altered[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(altered)
        try:
            torch.testing.assert_close(read_checkpoint(path)["module"], expected, rtol=0, atol=0)  # padding was hit
        except DamagedCheckpoint:
            caught += 1
    assert caught > 20


def test_a_newer_format_or_two_damaged_checkpoints_are_refused(half):
    torch.save(checkpoint(half) | {"format_version": 99}, half / "checkpoint.pth")
    assert "format version 99" in refused("--exp_dir", half)
    for name in ("checkpoint.pth", "checkpoint.prev.pth"):
        os.truncate(half / name, 100)
    assert "no whole earlier one" in refused("--exp_dir", half)


def fill_the_disk():
    """The system refuses to let any file grow past half a checkpoint."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))


def test_a_full_disk_leaves_the_last_checkpoint_whole(half, stored):
    before = (half / "checkpoint.pth").read_bytes()
    output = refused("--exp_dir", half, ranks=2, before=fill_the_disk)
    assert (
        output.count("Cannot write") == 1 and (half / "checkpoint.pth").read_bytes() == before and not leftovers(half)
    )
    run_main("--exp_dir", half)
    assert_same_run(half, stored / "whole1")


def lose_privileges():
    """Permissions do not bind root. This keeps its user but drops its capabilities."""
    import ctypes

    header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert os.geteuid() or ctypes.CDLL(None).capset(header, nothing) == 0


def test_a_read_only_folder_is_refused_before_training(half, base):
    half.chmod(0o555)
    try:
        assert "Permission denied" in refused("--exp_dir", half, before=lose_privileges, ranks=2)
        assert "Permission denied" in refused(*base, "--exp_dir", half / "new", before=lose_privileges)
    finally:
        half.chmod(0o755)
    assert len(losses(half)) == 4


def signal_at(step, rank, number, target="self"):
    original = Stepper.train_step

    def call(self, now, *args):
        if (now, dist.get_rank()) == (step, rank):
            for process in psutil.Process().children() * (target != "self") + [psutil.Process()] * (
                target != "workers"
            ):
                process.send_signal(number)
        return original(self, now, *args)

    Stepper.train_step = call


def test_a_second_launch_is_refused_while_the_first_lives_and_not_once_it_is_dead(half, stored):
    first = start_main("--exp_dir", half, before=partial(signal_at, 6, 0, signal.SIGSTOP))
    process, deadline = psutil.Process(first.processes[0].pid), time.monotonic() + 120
    while process.status() != psutil.STATUS_STOPPED and time.monotonic() < deadline:
        time.sleep(0.05)
    try:
        assert "Another run is using" in refused("--exp_dir", half) and len(losses(half)) == 5
    finally:
        process.kill()
        first.wait()
    run_main("--exp_dir", half)
    assert_same_run(half, stored / "whole1")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_one_rank_and_its_workers_makes_all_save_that_step(number, base, stored, tmp_path):
    flags = (*base, "--exp_dir", tmp_path, "--dataloader_workers", 1)
    result = run_main(*flags, ranks=2, check=False, before=partial(signal_at, 3, 1, number, "all"))
    assert result.code == 128 + number and checkpoint(tmp_path)["step"] == 3 and (tmp_path / "report.html").exists()
    run_main(*flags, ranks=2)
    assert_same_run(tmp_path, stored / "whole2")


def signal_during_the_last_score():
    signal_at(8, 1, signal.SIGTERM)


def test_a_run_stopped_before_its_last_score_makes_up_for_it(base, stored, tmp_path):
    assert run_main(*base, "--exp_dir", tmp_path, ranks=2, check=False, before=signal_during_the_last_score).code == 143
    assert "Finished" in run_main(*base, "--exp_dir", tmp_path, ranks=2).output
    assert [row["step"] for row in rows(tmp_path, "knn_top1")] == [0, 8]
    assert_same_run(tmp_path, stored / "whole2")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stuck_rank_is_named(number, base, tmp_path):
    launch = start_main(*base, "--exp_dir", tmp_path, "--timeout", 10, ranks=2, before=partial(signal_at, 3, 1, number))
    launch.processes[0].join(120)
    launch.processes[1].kill()
    output = launch.wait().output
    assert "Lost contact: rank 1 on " in output and "Traceback" not in output and checkpoint(tmp_path)["step"] == 2


def wait_as_a_gpu_does():
    """In step 3 rank 1 dies, and rank 0 waits in a call that raises nothing."""
    peers.STUCK_SECONDS = peers.ROLL_CALL_SECONDS = 0.5
    train_step = Stepper.train_step

    def stuck(self, step, *batch):
        if step == 3:
            os.kill(os.getpid(), signal.SIGKILL) if dist.get_rank() else time.sleep(600)
        return train_step(self, step, *batch)

    Stepper.train_step = stuck


def test_a_rank_that_would_wait_for_a_dead_one_names_it_and_ends_and_the_restart_is_exact(base, stored, tmp_path):
    output = refused(*base, "--exp_dir", tmp_path, ranks=2, before=wait_as_a_gpu_does)
    assert "Lost contact: rank 1 on " in output and checkpoint(tmp_path)["step"] == 2
    run_main(*base, "--exp_dir", tmp_path, ranks=2)
    assert_same_run(tmp_path, stored / "whole2")


def test_a_killed_loader_process_ends_the_run_with_a_checkpoint(base, stored, tmp_path):
    flags = (*base, "--exp_dir", tmp_path, "--dataloader_workers", 1)
    output = refused(*flags, ranks=2, before=partial(signal_at, 2, 1, signal.SIGKILL, "workers"))
    assert "A loader process died" in output and checkpoint(tmp_path)["step"] == len(losses(tmp_path))
    run_main(*flags, ranks=2)
    assert_same_run(tmp_path, stored / "whole2")


def poison(steps, where):
    """A NaN on rank 1 alone: in its images, or in a gradient under a finite loss."""
    call, loss = Stepper.train_step, MoCo.loss

    def poisoned_call(self, step, views, labels):
        self.method.poisoned = step in steps and dist.get_rank() == 1
        if self.method.poisoned and where == "images":
            views[1][0] = views[0][0] = torch.nan
        return call(self, step, views, labels)

    def poisoned_loss(self, *args):
        value, metrics = loss(self, *args)
        if self.poisoned:
            value.register_hook(lambda gradient: gradient * torch.nan)
        return value, metrics

    Stepper.train_step, MoCo.loss = poisoned_call, poisoned_loss


@pytest.mark.parametrize(("where", "opt"), [("images", "adamw"), ("gradient", "sgd"), ("gradient", "lamb")])
def test_a_nan_on_one_rank_is_skipped_by_all_and_touches_nothing(where, opt, base, tmp_path):
    flags = (*base, "--exp_dir", tmp_path, "--opt", opt)
    run_main(*flags, "--stop_after_steps", 2, ranks=2)
    before = checkpoint(tmp_path)
    assert "skipped it" in run_main(*flags, "--stop_after_steps", 3, ranks=2, before=partial(poison, [3], where)).output
    after = checkpoint(tmp_path)
    torch.testing.assert_close(
        *([state["module"], state["optimizer"]["state"]] for state in (before, after)), rtol=0, atol=0
    )
    run_main(*flags, ranks=2)
    assert [step for step, loss in losses(tmp_path) if loss is None] == [3]


def test_lasting_nan_stops_the_run_with_the_last_good_checkpoint(base, tmp_path):
    output = refused(
        *base, "--exp_dir", tmp_path, "--max_steps", 30, ranks=2, before=partial(poison, range(5, 99), "images")
    )
    assert "--base_lr" in output and checkpoint(tmp_path)["step"] == 4 and len(losses(tmp_path)) == 14


def ask_for_too_much_memory():
    Stepper.train_step = lambda *_: torch.empty(2**55)


def test_out_of_memory_names_the_flags_that_help(base, tmp_path):
    output = refused(*base, "--exp_dir", tmp_path, before=ask_for_too_much_memory)
    assert "Out of memory" in output and "--grad_checkpoint" in output


def use_another_disk(folder):
    """Each rank is a node of its own, for which the run folder's path leads somewhere else."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.chdir(folder[int(os.environ["RANK"])])


@pytest.mark.parametrize("shared", [True, False])
def test_two_nodes_resume_with_or_without_a_shared_disk_even_if_they_swap(shared, base, stored, tmp_path):
    disks = [tmp_path / "a", tmp_path / ("a" if shared else "b")]
    for disk in disks:
        disk.mkdir(exist_ok=True)
    run_main(*base, "--exp_dir", "run", "--stop_after_steps", 3, ranks=2, before=partial(use_another_disk, disks))
    output = run_main(*base, "--exp_dir", "run", ranks=2, before=partial(use_another_disk, disks[::-1])).output
    assert "Resuming at step 3" in output
    for disk in disks:
        assert_same_run(disk / "run", stored / "whole2")
        assert not leftovers(disk / "run")
