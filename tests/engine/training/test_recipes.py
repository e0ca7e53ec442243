"""One flag changes one thing, a published recipe is what was published, and trained weights are protected."""

import numpy as np
import pytest
import timm
import torch

from diptych.configs.settings import UserFlags
from diptych.configs.yaml_files import read_recipe
from diptych.data.sources.arrays import from_arrays
from diptych.engine.store.weights import read_weights
from diptych.engine.tasks import get_task
from diptych.engine.training.new_run import resolve_settings, with_method_defaults
from diptych.models.methods import METHODS

IMAGES = from_arrays(np.random.default_rng(0).integers(0, 256, (256, 8, 8, 3), np.uint8)).all


def resolve(config=None, **flags):
    asked = UserFlags((read_recipe(config) if config else {}) | {"data_path": "/images", "precision": "fp32"} | flags)
    task = get_task(asked.or_default("method"))
    task.begin = lambda *_: None  # distillation would read its teacher
    weights = read_weights(asked.get("init_weight", "random"))
    return resolve_settings(with_method_defaults(asked), task, weights, IMAGES, 0.0).flatten()


def changes(before, after):
    return {name for name in before if before[name] != after[name]}


def assert_has(settings, expected):
    assert {name: settings[name] for name in expected} == expected


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "weights.pth"
    torch.save(timm.create_model("resnet18", num_classes=0).state_dict(), path)
    return path


@pytest.mark.parametrize("method", ["moco", "dino"])
@pytest.mark.parametrize(
    ("flags", "refitted"),
    [
        ({"base_lr": 0.01}, set()),
        ({"opt": "adamw"}, {"base_lr"}),
        ({"opt": "sgd"}, {"base_lr", "wd"}),
        ({"stem": "small"}, set()),
        ({"model": "ws_resnet18_gn"}, set()),
        ({"model": "ws_resnet50"}, {"resnet_start"}),
    ],
)
def test_a_flag_leaves_the_rest_of_the_tuned_recipe(method, flags, refitted):
    assert changes(resolve(method=method), resolve(method=method, **flags)) == {*flags, *refitted}


@pytest.mark.parametrize(
    ("flags", "refitted"),
    [
        ({"base_lr": 0.001}, set()),
        ({"opt": "sgd"}, {"base_lr"}),
        ({"train_blocks": 0}, set()),
        ({"small_views": 4}, set()),
        ({"small_views": 0}, {"large_views", "small_size", "small_crop"}),
        ({"large_views": 2}, {"small_views", "small_size", "small_crop"}),
    ],
)
def test_a_flag_leaves_the_other_rules_for_trained_weights(flags, refitted, resnet):
    usual = {"init_weight": resnet, "input_size": 224, "eval_every": 0, "eval_images": 500}
    assert changes(resolve(**usual), resolve(**usual, **flags)) == {*flags, *refitted}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_protects_the_weights_that_it_continues(method, resnet):
    settings = resolve(method=method, init_weight=resnet, max_steps=1000)
    protection = {"train_blocks": 3, "freeze_bn": True, "backbone_lr_scale": 0.1, "head_warmup": 0.05, "clip": 1}
    assert_has(settings, protection | {"opt": "adamw", "wd": 0, "wde": 0, "resnet_start": "timm"})


def test_spark_keeps_its_own_optimizer_for_random_weights():
    assert_has(resolve(method="spark"), {"opt": "lamb", "wd": 0.04, "wde": 0.2, "clip": 5})


def test_mocov2_is_the_published_recipe():
    network = {"method": "moco", "model": "resnet50", "stem": "standard", "resnet_start": "timm", "dp": 0}
    network |= {"train_blocks": None, "freeze_bn": False, "sbn": False, "bn_group_size": 32}
    head = {"proj_layers": 2, "proj_hidden": 2048, "proj_dim": 128, "proj_norm": "none", "proj_out_bn": False}
    loss = {"queue_size": 65536, "momentum": 0.999, "momentum_end": None, "temperature": 0.2, "eqco_alpha": None}
    loss |= {"symmetric": False, "batch_negatives": False, "proj_ws": False}
    schedule = {"opt": "sgd", "base_lr": 0.03, "bs": 256, "wd": 1e-4, "wde": 0, "ep": 200, "wp_ep": 0, "clip": 0}
    schedule |= {"backbone_lr_scale": 1, "head_warmup": 0, "layer_decay": 1}
    views = {"input_size": 224, "large_views": 2, "small_views": 0, "crop": [0.2, 1], "flip_p": 0.5, "rotate_p": 0}
    views |= {"jitter_p": 0.8, "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1, "grey_p": 0.2}
    views |= {"blur_p": 0.5, "solarize_p": 0, "auto_augment": "none"}
    views |= {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    assert_has(resolve("mocov2"), network | head | loss | schedule | views)


@pytest.mark.parametrize("config", ["cifar10", "stl10", "imagenet"])
def test_the_long_recipes_take_nothing_from_the_one_for_short_runs(config):
    plain = {"resnet_start": "timm", "batch_negatives": False, "proj_out_bn": False, "views": "photos"}
    assert_has(resolve(config), plain | {"symmetric": config == "cifar10", "temperature": 0.2, "opt": "sgd"})
