"""The commands with several threads, at ordinary numbers of classes and features. Some solvers hang only there."""

import os
from functools import partial

import pytest
from test_auto import without_network

from conftest import make_images, run_main


def with_threads(*downloads):
    os.environ["OMP_NUM_THREADS"] = "4"
    without_network(*downloads)


@pytest.fixture(scope="module")
def twenty_classes(tmp_path_factory):
    return make_images(tmp_path_factory.mktemp("classes"), 24, classes=[f"class {number}" for number in range(20)])


def test_compare_and_linear(twenty_classes):
    flags = ("--data_path", twenty_classes, "--init_weight", "random", "--model", "quick24")
    assert "with 10 labels a class" in run_main("compare", *flags, before=with_threads).output
    assert "95% interval" in run_main("linear", *flags, before=with_threads).output


def test_auto(twenty_classes, teacher, tmp_path):
    flags = (
        "--data_path",
        twenty_classes,
        "--eval_path",
        twenty_classes,
        "--budget_minutes",
        15,
        "--exp_dir",
        tmp_path,
    )
    assert "on 10 labels a class" in run_main("auto", *flags, before=partial(with_threads, teacher)).output
