"""Under the real torchrun, and installed. These start fresh interpreters, and so are the slow tests."""

import os
import shutil
import subprocess
import sys
import zipfile

from conftest import ROOT, TINY, losses


def call(*words, **options):
    result = subprocess.run([str(word) for word in words], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_run_under_torchrun_survives_random_kills():
    assert "the same bits" in call(sys.executable, ROOT / "benchmarks/faults.py", "--faults", 1, "--only", "moco")


def test_the_wheel_is_one_package_that_pretrains_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    call(
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "-n",
        "-o",
        tmp_path,
        shutil.copytree(ROOT, tmp_path / "source", ignore=ignored),
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.partition("/")[0].partition("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"diptych"}
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel)
    flags = (*TINY, "--config", "demo", "--max_steps", 2, "--eval_images", 50, "--exp_dir", "run")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    call(tmp_path / "site/bin/diptych", *flags, "--stop_after_steps", 1, **options)
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    call(*torchrun, "--nproc_per_node", 2, "-m", "diptych", *flags, **options)
    assert [step for step, _ in losses(tmp_path / "run")] == [1, 2]
