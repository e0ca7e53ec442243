"""The commands of docs/tutorial.md, as they are printed there. Only the downloads and auto's time are made small."""

import re
import shlex
import shutil
import textwrap

from served import Served, read_labels

from conftest import ROOT, make_images
from diptych.__main__ import main
from diptych.engine.auto import plan, runs, speed


def test_the_tutorial_leads_from_a_folder_to_an_onnx_file(teacher, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    for path in make_images(tmp_path / "sorted", 40).glob("*/*"):
        shutil.copy(path, tmp_path / "images" / f"{path.parent.name}_{path.name}")
    new_images = sorted(make_images(tmp_path / "new", 5, seed=1).glob("*/*"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plan, "DOWNLOADS", (str(teacher),))
    monkeypatch.setattr(runs, "steps_within", lambda *_: 2)
    monkeypatch.setattr(speed, "TIMED_SECONDS", 0.05)
    page = (ROOT / "docs/tutorial.md").read_text()
    label, *others = (shlex.split(line) for line in re.findall(r"^ *diptych (.*)", page, re.MULTILINE))
    assert [words[0] for words in (label, *others)] == ["label", "auto", "export"]

    flags = dict(zip(label[1::2], label[2::2])) | {"--input_size": 20}
    data, out, _ = (tmp_path / flags.pop(name) for name in ("--data_path", "--out", "--init_weight"))
    with Served(data, out, *(word for pair in flags.items() for word in pair), weights=teacher) as served:
        while len(read_labels(out)) < 30:
            served.label_next()
            served.learned()
    assert [main(words) for words in others] == [0, 0]

    answers = []
    for path in new_images:
        shutil.copy(path, "photo.png")
        exec(textwrap.dedent(re.search(r"```python\n(.*?) *```", page, re.DOTALL)[1]), names := {})
        answers.append(names["label"] == path.parent.name)
    assert sum(answers) >= 9
