"""Flags and YAML files."""

import pytest
from torch.distributed.run import get_args_parser

from conftest import ROOT
from diptych.configs.arguments import parse
from diptych.configs.errors import UserError
from diptych.configs.settings import FLAGS
from diptych.configs.yaml_files import find_recipe, read_recipe, recipe_names

CLEAN = "base_lr: 0.001\nopt: adamw\nsbn: true\ncrop: [0.5, 1]\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        ("# réglages\n" + CLEAN.replace(": ", ":\t")).encode(),
        b"---\nBase-LR: 1e-3\nOPT: AdamW\n\nsbn: Yes\ncrop: 0.5, 1\nbs:\ntemperature:\n",
    ],
)
def test_variants_of_a_yaml_file_give_the_clean_result(content, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert read_recipe(str(tmp_path / "mine.yaml")) == {"base_lr": 0.001, "opt": "adamw", "sbn": True, "crop": (0.5, 1)}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_yaml_file_that_is_not_utf_8_is_refused_with_the_way_out(encoding, tmp_path):
    (tmp_path / "mine.yaml").write_bytes((CLEAN + "# réglages" * (encoding == "cp1252")).encode(encoding))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read_recipe(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base_lr: 0,001", "point for decimals"),
        ("baselr: 1", "Did you mean 'base_lr'"),
        ("opt: adam", "Did you mean 'adamw'"),
        ("bs: 8\nBS: 16", "twice"),
        ("bs = 8", "key: value"),
        ("bs: 0", "at least 2"),
        ("format_version: 2", "newer Diptych"),
        ("train:\n  bs: 8", "line 1: 'train' takes a value or a plain list"),
        ("crop: " + "[" * 10_000, "limit of 8 levels"),
        ("mean: &a [1, 1]\nstd: &b [*a, *a]\ncrop: [*b, *b]", "line 2: 'std' takes a value or a plain list"),
        ("#" * (17 << 20), "limit of 16 MB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_yaml_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_recipe(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("name", "text"),
    [("label_column", "no"), ("label_column", "010"), ("exp_name", "1e-3"), ("exp_name", "2026-01-02"), ("seed", "010"),
     ("exp_name", "1.10"), ("exp_name", "12:30"), ("base_lr", "1e-3"), ("sbn", "no"), ("proj_norm", "none")],
)  # fmt: skip
def test_a_yaml_value_means_what_it_would_as_a_flag(name, text, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"{name}: {text}\n")
    assert read_recipe(str(tmp_path / "mine.yaml")) == {name: parse(["--exp_dir=x", f"--{name}", text])[1][name]}


def test_flags_beat_the_recipe_and_a_length_displaces_another():
    _, given = parse(["--exp_dir=x", "--config", "spark_resnet50", "--bs", "64", "--max_steps", "5"])
    assert (given["bs"], given["max_steps"], given["wd"]) == (64, 5, 0.04) and "ep" not in given


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_is_valid_and_headed(name):
    assert "method" in read_recipe(name) and find_recipe(name).read_text().startswith("# ")


def test_torchrun_passes_every_flag_on_and_the_docs_name_it():
    parser, docs = get_args_parser(), (ROOT / "docs/flags.md").read_text()
    for name in (*FLAGS, "config"):
        assert parser.parse_args(["main.py", f"--{name}", "1"]).training_script_args == [f"--{name}", "1"]
        assert f"`--{name}`" in docs or FLAGS[name].group.startswith("--method")  # a new method brings its own
