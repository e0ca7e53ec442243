"""The examples in docs/python.md, run in order exactly as they are printed there."""

import dataclasses
import inspect
import re
import shutil

import diptych
from conftest import ROOT, make_images
from diptych.configs.commands import COMMANDS

PAGE = (ROOT / "docs/python.md").read_text()


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(make_images(tmp_path / "images", 24) / "a/000.png", "photo.png")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert names["run"].finished and names["found"].features.shape == (48, names["width"])
    assert all(parameter.requires_grad for parameter in names["classifier"].parameters())
    assert "nowhere" in capsys.readouterr().out.splitlines()[-1]


def test_the_table_has_every_function_with_the_fields_of_its_result():
    for name in COMMANDS:
        result = inspect.signature(getattr(diptych, name)).return_annotation.split(" | ")[0]
        row = re.search(rf"^\|[^|]*`{name}`[^|]*\| `{result}` \|(.*)", PAGE, re.MULTILINE)
        assert row, f"docs/python.md needs a row for {name}, which returns {result}"
        fields = {re.sub("_low|_high", "", field.name) for field in dataclasses.fields(getattr(diptych, result))}
        assert all(f"`{field}`" in row[1] for field in fields), name
