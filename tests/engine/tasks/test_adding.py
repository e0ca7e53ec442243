"""The task in docs/architecture.md works as it stands there, in a checkout that has no other change."""

import re
import shutil
import subprocess
import sys

from PIL import Image

from conftest import ROOT, TINY, make_images

USE = """
import runpy, sys
runpy.run_path("checkout/checkout.py")["register_package"]()
import diptych
from diptych.__main__ import main

train = ["grade", "--exp_dir", "run", "--data_path", "images", "--max_steps", "60", *sys.argv[1:]]
assert not main([*train, "--stop_after_steps", "3"]) and not main(train)
assert not main(["predict", "--data_path", "images/b", "--init_weight", "run", "--out", "grades.csv"])
print(open("grades.csv").read().replace(",", " "))
printed = {}
exec(diptych.export(init_weight="run", format="onnx", with_preprocessing=True, out="m.onnx").usage, printed)
print("ONNX", printed["session"].run(["grade"], {"image": printed["read"]("images/b/000.png")})[0].item())
print("Python", diptych.load_model("run")("images/b/000.png"))
print("Verdict", diptych.report(exp_dir="run").outcome)
"""


def test_a_task_is_one_folder_and_one_line(tmp_path):
    section = (ROOT / "docs/architecture.md").read_text().partition("## Adding a task")[2]
    line, defaults, task = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    others = shutil.ignore_patterns(".*", "tests", "runs", "docs", "benchmarks")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=others)
    registry = checkout / "configs/tasks.py"
    registry.write_text(registry.read_text().replace("TASK_OF_COMMAND =", line + "TASK_OF_COMMAND ="))
    (folder := checkout / "engine/tasks/grades").mkdir()
    for name, text in {"__init__.py": "", "defaults.yaml": defaults, "task.py": task}.items():
        (folder / name).write_text(text)
    for path in make_images(tmp_path / "images", 60).glob("a/*"):
        Image.open(path).point(lambda value: value // 3).save(path)

    command = [sys.executable, "-c", USE, *map(str, TINY), "--base_lr", "0.5"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    grades = [float(grade) for grade in re.findall(r"^(?:000.png|ONNX|Python) (\S+)$", done.stdout, re.MULTILINE)]
    assert len(grades) == 3 and max(grades) - min(grades) < 1e-3 and round(grades[0]) == 1
    assert "Verdict better" in done.stdout and "95% interval" in (tmp_path / "run/report.html").read_text()
