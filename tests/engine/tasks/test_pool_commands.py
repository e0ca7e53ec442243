"""--labels beside a pool, and lists whose images a model picked, through the commands."""

import shutil

import numpy as np
import pytest

import diptych
from conftest import assert_same_run, checkpoint, make_images, run_main, write_list
from diptych.configs.sections import DataSettings
from diptych.data.targets import read_classes
from diptych.engine.evaluation.splits import split_for_scoring


def every_third_at_random(number):
    return "model" if number % 3 else "random"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The pool has class folders that are not to be read, and the list has 18 of its 90 images."""
    folder = tmp_path_factory.mktemp("pool")
    images = sorted(make_images(folder / "pool", 30, classes="abc").glob("*/*"))
    make_images(folder / "new", 10, classes="abc", seed=1)
    return folder / "pool", write_list(folder / "list.csv", images[::5], every_third_at_random), folder / "new"


def test_linear_learns_from_the_list_alone_and_scores_only_what_was_drawn_at_random(data, teacher, tmp_path):
    pool, labels, new = data
    found = diptych.linear(data_path=pool, labels=labels, init_weight=teacher, out=tmp_path / "model.pth")
    assert found.images == 6 and "The 72 images without labels" in found.report.read_text()
    misfiled = shutil.copytree(pool, tmp_path / "misfiled")
    (misfiled / "a").rename(misfiled / "a2")
    listed = [image for image in misfiled.glob("*/*") if int(image.stem) % 5 == 0]
    for image in listed:
        image.unlink()
    diptych.linear(data_path=misfiled, labels=labels, init_weight=teacher, out=tmp_path / "other.pth")
    answers = [diptych.predict(data_path=new, init_weight=tmp_path / name) for name in ("model.pth", "other.pth")]
    assert answers[0].classes == list("abc")
    np.testing.assert_allclose(answers[0].confidences, answers[1].confidences, atol=1e-3)


def test_what_is_scored_is_never_in_the_pool_even_as_a_copy(data, tmp_path):
    pool, labels, new = data
    shutil.copy(new / "a/000.png", tmp_path / "copy.png")
    settings = DataSettings(data_path=(str(pool), str(new), str(tmp_path)), labels=(str(labels),), eval_path=str(new))
    split = split_for_scoring(read_classes(settings), settings, 0, may_cross_validate=True)
    assert (len(split.train), len(split.val), len(split.pool)) == (18, 30, 72) and (split.pool.labels == -1).all()


def test_how_an_image_was_chosen_outlasts_packing_and_a_second_path(data, tmp_path):
    pool, labels, _ = data
    diptych.pack(data_path=labels, out=tmp_path / "packed")
    for paths in ([tmp_path / "packed"], [pool, labels]):
        settings = DataSettings(data_path=tuple(map(str, paths)))
        split = split_for_scoring(read_classes(settings), settings, 0)
        assert split.train.is_picked().sum() == 12 and not split.val.is_picked().any()


def test_picked_images_alone_give_no_score(data, teacher, tmp_path):
    labels = write_list(tmp_path / "list.csv", sorted(data[0].glob("*/*"))[::5], lambda number: "model")
    found = diptych.linear(data_path=labels, init_weight=teacher)
    assert found.top1 is None and "too few of the labelled images were drawn at random" in found.headline


def trust_the_pool():
    from diptych.engine.evaluation import with_pool

    with_pool._best_mixture = lambda *_: with_pool.Mixture(1.0, 0.1)


def test_finetune_learns_the_guesses_and_resumes_with_them_on_other_ranks(data, teacher, tmp_path):
    pool, labels, _ = data
    words = ("finetune", "--data_path", pool, "--labels", labels, "--init_weight", teacher, "--folds", 2)
    words += ("--max_steps", 6, "--bs", 8, "--bn_group_size", 2, "--log_every", 1, "--precision", "fp64")
    run_main(*words, "--exp_dir", tmp_path / "whole", before=trust_the_pool)
    run_main(*words, "--exp_dir", tmp_path / "cut", "--stop_after_steps", 3, ranks=2, before=trust_the_pool)
    run_main("finetune", "--exp_dir", tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut", 1e-6)
    saved = checkpoint(tmp_path / "cut")
    assert saved["fitted"]["guesses"]["classes"].shape == (3, 72) and saved["args"]["ep"] == pytest.approx(6 / 11, 0.01)
    assert diptych.report(exp_dir=tmp_path / "cut").scores["val_images"] == 6


def test_labels_take_their_groups_from_a_column_that_only_the_pool_has(data, tmp_path):
    pool, labels, _ = data
    rows = (f"{image},{int(image.stem) // 10}" for image in sorted(pool.glob("*/*")))
    (tmp_path / "pool.csv").write_text("\n".join(["path,slide", *rows]))
    settings = DataSettings(data_path=(str(tmp_path / "pool.csv"),), labels=(str(labels),), group_column="slide")
    split = split_for_scoring(read_classes(settings), settings, 0, may_cross_validate=True)
    assert (len(split.train), len(split.pool), len(set(split.train.groups))) == (18, 72, 3)


def test_a_mistyped_group_column_is_refused_for_a_number_too(data, tmp_path):
    rows = (f"{image},{number / 7},{number % 9}" for number, image in enumerate(sorted(data[0].glob("*/*"))))
    (tmp_path / "list.csv").write_text("\n".join(["path,weight,slide", *rows]))
    with pytest.raises(diptych.UserError, match="--group_column slied"):
        diptych.linear(data_path=tmp_path / "list.csv", init_weight="pixels", target="number", group_column="slied")
