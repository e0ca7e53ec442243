"""Flags, YAML files, schedules, and the rules of the layout."""

import ast

import pytest
import torch
from torch.distributed.run import get_args_parser

from conftest import ROOT
from diptych.configs.arguments import parse, read_recipe, recipe_names
from diptych.configs.errors import UserError
from diptych.configs.schema import FIELDS, Config
from diptych.models.backbones.encoders import get_encoder
from diptych.utils.optim.optimizers import make_optimizer, parameter_groups
from diptych.utils.optim.schedules import Schedule

CLEAN = "base_lr: 0.001\nopt: adamw\nsbn: true\ncrop: [0.5, 1]\n"
LAYERS = {"main": 0, "engine": 1, "models": 2, "data": 2, "utils": 2, "dist": 3, "configs": 4}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# réglages\n" + CLEAN.replace(": ", ":\t")).encode("cp1252"),
        b"---\nBase-LR: 1e-3\nOPT: AdamW\n\nsbn: Yes\ncrop: 0.5, 1\nbs:\ntemperature:\n",
    ],
)
def test_variants_of_a_yaml_file_give_the_clean_result(content, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert read_recipe(str(tmp_path / "mine.yaml")) == {"base_lr": 0.001, "opt": "adamw", "sbn": True, "crop": (0.5, 1)}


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
    ],
)
def test_a_wrong_yaml_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_recipe(str(tmp_path / "mine.yaml"))


def test_flags_beat_the_recipe_and_a_length_displaces_another():
    _, given = parse(["--exp_dir=x", "--config", "spark_resnet50", "--bs", "64", "--max_steps", "5"])
    assert (given["bs"], given["max_steps"], given["wd"]) == (64, 5, 0.04) and "ep" not in given


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_is_valid_and_headed(name):
    assert Config(**read_recipe(name)) != Config() and next(ROOT.glob(f"configs/*/{name}.yaml")).read_text().startswith(
        "# "
    )


def test_torchrun_passes_every_flag_on_and_the_docs_name_it():
    parser, docs = get_args_parser(), (ROOT / "docs/flags.md").read_text()
    for name in (*FIELDS, "config"):
        assert parser.parse_args(["main.py", f"--{name}", "1"]).training_script_args == [f"--{name}", "1"]
        assert f"`--{name}`" in docs


def test_the_schedule_warms_up_then_follows_torchs_cosine():
    schedule = Schedule(steps=25, warmup_steps=4, peak_lr=2.0, wd=0.04, wd_end=0.2)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.002), [0.5, 1.0, 1.5, 2.0]
    for _ in range(21):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), cosine.step()
    assert [schedule.lr(step) for step in range(1, 26)] == pytest.approx(expected)
    assert [schedule.weight_decay(step) for step in (1, 13, 25)] == pytest.approx([0.04, 0.12, 0.2])


def test_layer_decay_and_the_heads_warm_up_reach_the_optimizer():
    model = torch.nn.ModuleDict({"encoder": get_encoder("resnet18"), "head": torch.nn.Linear(2, 2)})
    optimizer = make_optimizer("adamw", parameter_groups(model, model.encoder, 0.5))
    schedule = Schedule(10**6, 2, 1.0, 0.1, 0.1, backbone_scale=0.1, head_only_steps=3)

    def setting(key, name, step):
        schedule.apply(optimizer, step)
        return next(g[key] for g in optimizer.param_groups if any(p is model.get_parameter(name) for p in g["params"]))

    names = ("head.weight", "encoder.layer4.1.conv2.weight", "encoder.layer4.0.conv2.weight")
    assert [setting("lr", name, 3) for name in names] == [1, 0, 0]
    assert [setting("lr", name, 9) for name in names] == pytest.approx([1, 0.1, 0.05])
    assert [setting("weight_decay", name, 9) for name in ("head.weight", "head.bias")] == [0.1, 0]


def test_imports_run_one_way_and_only_dist_touches_torch_distributed():
    files = [path for top in LAYERS for path in (*ROOT.glob(f"{top}.py"), *ROOT.glob(f"{top}/**/*.py"))]
    assert len(files) > 50
    for path in files:
        own, text = path.relative_to(ROOT).parts[0].removesuffix(".py"), path.read_text()
        assert own == "dist" or "torch.distributed" not in text, path
        for node in ast.walk(ast.parse(text)):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
                top = name.removeprefix("diptych.").partition(".")[0]
                assert top == own or LAYERS.get(top, 9) > LAYERS[own], f"{path} imports {name}"
    assert len((ROOT / "main.py").read_text().splitlines()) < 200


@pytest.mark.parametrize("shape", [(6, 4, 3, 3), (20, 5)])
def test_muon_maps_the_singular_values_by_its_polynomial_and_leaves_vectors_to_adamw(shape):
    layer = torch.nn.ParameterList(torch.zeros(size, dtype=torch.float64) for size in (shape, 3))
    optimizer = make_optimizer("muon", parameter_groups(layer, layer))
    Schedule(1, 0, 0.5, 0.0, 0.0).apply(optimizer, 1)
    layer[0].grad, layer[1].grad = gradients = [torch.randn_like(parameter) for parameter in layer]
    optimizer.step()
    left, values, right = torch.linalg.svd(gradients[0].flatten(1), full_matrices=False)
    values = values / values.norm()
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = -0.5 * 0.2 * max(len(left), right.shape[1]) ** 0.5 * (left * values) @ right
    torch.testing.assert_close(
        [layer[0].flatten(1), layer[1]], [expected, -0.5 * gradients[1].sign()], rtol=0, atol=1e-4
    )
