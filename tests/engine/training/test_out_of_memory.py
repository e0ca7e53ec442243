"""A device that holds only so many images at once."""

from functools import partial

import pytest
import torch

from conftest import TINY, assert_same_run, checkpoint, refused, run_main
from diptych import dist
from diptych.engine.training.step import Stepper


def hold_at_most(images, from_step=1, rank=0):
    """It runs out at the end of a forward pass, when BatchNorm has already counted the batch."""
    encode = Stepper._encode

    def limited(self, model, step, number, part):
        encodings = encode(self, model, step, number, part)
        if len(part[0]) > images and step >= from_step and dist.get_rank() == rank:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return encodings

    Stepper._encode = limited


@pytest.fixture(scope="module")
def flags(images):
    return (*TINY, "--data_path", images, "--max_steps", 5, "--precision", "fp64")


@pytest.fixture(scope="module")
def roomy(flags, tmp_path_factory):
    run_main(*flags, "--exp_dir", folder := tmp_path_factory.mktemp("roomy"))
    return folder


@pytest.mark.parametrize(("ranks", "limit", "parts"), [(1, (2, 3), 4), (2, (2, 1, 1), 2)])
def test_the_run_goes_on_in_parts_and_is_the_same(ranks, limit, parts, flags, roomy, tmp_path):
    output = run_main(*flags, "--exp_dir", tmp_path, ranks=ranks, before=partial(hold_at_most, *limit)).output
    assert f"computed in {parts} parts" in output
    assert_same_run(roomy, tmp_path, 1e-8)


def test_where_no_parts_fit_every_finished_step_is_saved(flags, roomy, tmp_path):
    assert "--grad_checkpoint" in refused(*flags, "--exp_dir", tmp_path, before=partial(hold_at_most, 1, 4))
    assert checkpoint(tmp_path)["step"] == 3
    run_main(*flags, "--exp_dir", tmp_path)
    assert_same_run(roomy, tmp_path)


def test_one_batch_norm_group_of_the_whole_batch_is_never_cut(flags, tmp_path):
    one_group = ("--bn_group_size", "", "--sbn")
    output = refused(*flags, *one_group, "--exp_dir", tmp_path, before=partial(hold_at_most, 4))
    assert "Out of memory" in output and "parts" not in output
