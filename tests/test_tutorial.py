"""The commands of docs/tutorial.md, as they are printed there. Only auto's downloads and its time are made small."""

import csv
import re
import shlex
import shutil
import textwrap

from conftest import ROOT, make_images
from diptych.__main__ import main
from diptych.engine.auto import plan, runs


def test_the_tutorial_leads_from_a_folder_to_an_onnx_file(teacher, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    for path in make_images(tmp_path / "sorted", 40).glob("*/*"):
        shutil.copy(path, tmp_path / "images" / f"{path.parent.name}{path.name}")
    shutil.copy(tmp_path / "images/b007.png", tmp_path / "photo.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plan, "DOWNLOADS", (str(teacher),))
    monkeypatch.setattr(runs, "steps_within", lambda *_: 2)
    page = (ROOT / "docs/tutorial.md").read_text()
    commands = [shlex.split(line) for line in re.findall(r"^ *diptych (.*)", page, re.MULTILINE)]
    assert [words[0] for words in commands] == ["check", "auto", "select", "linear", "predict", "export"]
    for words in commands:
        assert main(words) == 0
        if words[0] == "select":
            unfilled = (tmp_path / "to_label.csv").read_text()
            (tmp_path / "to_label.csv").write_text(re.sub(r"(images/(.).*?,)", r"\1\2", unfilled))

    with open("labels.csv") as file:
        labels = {row["path"]: row["label"] for row in csv.DictReader(file)}
    assert len(labels) == 80 and sum(path[0] == label for path, label in labels.items()) >= 72
    names = {}
    exec(textwrap.dedent(re.search(r"```python\n(.*?) *```", page, re.DOTALL)[1]), names)
    assert names["label"] == labels["b007.png"]
