"""The command line as a shell meets it: --help, pipes, Ctrl-C and odd paths."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from conftest import ROOT, TINY, Launch, checkpoint, refused, rows, run_main
from diptych.__main__ import launch
from diptych.configs.commands import COMMANDS

# Runs main.py, and does something when a module is first imported.
ON_IMPORT = """
import os, runpy, signal, sys
class Watcher:
    def find_spec(self, name, *_):
        if name == {module!r}:
            {action}
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Watcher())
sys.argv[0] = "main.py"
runpy.run_path("main.py", run_name="__main__")
"""


def main_py(*words, module="torch", action="os._exit(99)", stdout=subprocess.PIPE):
    command = [sys.executable, "-c", ON_IMPORT.format(module=module, action=action), *map(str, words)]
    return subprocess.run(command, cwd=ROOT, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=120)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_only_the_commands_own_flags_and_imports_no_torch(name):
    result = main_py(name, "--help")
    assert result.returncode == 0, result.stderr
    shown = set(re.findall(r"^  --(\w+)", result.stdout, re.MULTILINE))
    assert shown == {"config", *COMMANDS[name].flags} >= set(COMMANDS[name].needs)
    assert ("queue_size" in shown) <= ("exp_name" in shown)  # only a command that trains has a method's flags


@pytest.mark.parametrize("module", ["diptych.api", "yaml", "torch"])
def test_ctrl_c_during_start_up_ends_quietly(module, tmp_path):
    result = main_py("--exp_dir", tmp_path / "run", module=module, action="signal.raise_signal(signal.SIGINT)")
    assert (result.returncode, result.stderr) == (130, "") and not list(tmp_path.iterdir())


def test_help_into_a_closed_pipe_ends_quietly(closed_pipe):
    result = main_py("--help", stdout=closed_pipe)
    assert (result.returncode, result.stderr) == (0, "")


def launch_into_a_closed_pipe(words):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    sys.argv[1:] = map(str, words)
    return launch()


def test_a_run_whose_reader_has_gone_goes_on_to_its_end(images, tmp_path):
    words = (*TINY, "--data_path", images, "--exp_dir", tmp_path, "--max_steps", 2)
    result = Launch(launch_into_a_closed_pipe, (words,)).wait()
    assert result.code == 0 and "Traceback" not in result.output and "BrokenPipe" not in result.output, result.output
    assert checkpoint(tmp_path)["step"] == 2 and "Finished" in (tmp_path / "stdout_backup.txt").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_exp_dir_and_out_need_not_be_utf_8(images, tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    run = odd / os.fsdecode(b"r\xe9n")
    output = run_main(*TINY, "--data_path", images, "--exp_dir", run, "--max_steps", 5, "--profile").output
    assert "not UTF-8" in output and "--tb_lg_dir" in output
    assert json.loads((run / "trace.json").read_text(errors="replace"))["traceEvents"]
    assert checkpoint(run)["step"] == 5 and "</html>" in (run / "report.html").read_text()
    weights = ("--init_weight", run, "--exp_dir", run)
    outputs = {
        "features.npz": ("embed", "--data_path", images, *weights),
        "checked": ("check", "--data_path", images),
        "packed": ("pack", "--data_path", images),
    }
    for name, words in outputs.items():
        run_main(*words, "--out", odd / name)
    assert len(np.load(odd / "features.npz")["features"]) == 56 and (odd / "checked/report.json").is_file()
    run_main("knn", "--data_path", odd / "packed", *weights)
    assert [row["command"] for row in rows(run, "command")] == ["embed", "knn"]
    to_timm = ("export", "--format", "timm", "--init_weight", "random", "--model", "resnet10t", "--input_size", 32)
    assert "caf\\xe9/timm is not UTF-8" in refused(*to_timm, "--out", odd / "timm")


@pytest.mark.parametrize(
    ("command", "flag", "users"),
    [
        ("predict", "base_lr", "pretrain, finetune, segment, detect"),
        ("embed", "count", "select"),
        ("pack", "knn_k", "knn"),
    ],
)
def test_a_flag_that_a_command_does_not_use_is_refused_with_those_that_do(command, flag, users, images, tmp_path):
    weights = ("--init_weight", "random") * (command != "pack")
    output = refused(command, "--data_path", images, *weights, "--out", tmp_path / "out", f"--{flag}", 1)
    assert f"--{flag}" in output and users in output and not list(tmp_path.iterdir())
