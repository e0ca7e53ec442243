"""Which images are learned from and which are scored."""

import numpy as np
import pytest

from conftest import make_images
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data.sources.arrays import from_arrays
from diptych.data.targets import read_classes, with_classes
from diptych.engine.evaluation.sampling import hold_out, stratified_sample
from diptych.engine.evaluation.splits import split_for_scoring


def data(train, val=None, classes="abc", seed=0):
    rng = np.random.default_rng(seed)

    def noise(labels):
        return None if labels is None else rng.integers(256, size=(len(labels), 8, 8, 3), dtype=np.uint8)

    return from_arrays(noise(train), np.array(train), noise(val), val and np.array(val), classes)


def labelled_splits(splits, seed, held_out=None, learned=(), **flags):
    return split_for_scoring(with_classes(splits, held_out), DataSettings(**flags), seed, learned=learned)


def names(source):
    return {source.name(index) for index in range(len(source))}


@pytest.mark.parametrize("seed", range(10))
def test_each_class_is_held_out_in_proportion_and_keeps_a_training_image(seed):
    rng = np.random.default_rng(seed)
    totals, fraction = np.array([1, 2, *rng.integers(3, 80, 5)]), rng.uniform(0.02, 0.98)
    labels = rng.permutation(np.repeat(np.arange(7), totals))
    held = np.bincount(labels[hold_out(labels, np.arange(len(labels)), fraction)], minlength=7)
    assert (held < totals).all() and (held[1:] > 0).all() and (abs(held - fraction * totals) < 1).all()


@pytest.mark.parametrize("seed", range(10))
def test_no_group_is_divided_and_the_share_stays_near(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(60, size=600)
    labels = np.where(rng.random(600) < 0.8, groups % 3, rng.integers(3, size=600))  # groups lean towards a class
    held = hold_out(labels, groups, 0.25)
    assert not set(groups[held]) & set(groups[~held])
    np.testing.assert_allclose(np.bincount(labels[held]) / np.bincount(labels), 0.25, atol=0.07)


def test_groups_larger_than_the_share_still_give_a_held_out_side():
    labels, groups = np.tile([0, 1], 10), np.repeat([0, 1], [12, 8])
    assert hold_out(labels, groups, 0.1).tolist() == (groups == 1).tolist()


def test_a_csv_column_keeps_patients_on_one_side(tmp_path):
    files = sorted(make_images(tmp_path, 20, 8).glob("*/*.png"))
    rows = [f"{file.relative_to(tmp_path)},{file.parent.name},p{int(file.stem) // 2}" for file in files]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,patient", *rows]))

    def patients(learned=(), **flags):
        settings = DataSettings(data_path=(str(tmp_path / "list.csv"),), **flags)
        split = split_for_scoring(read_classes(settings), settings, 0, learned=learned)
        return [{int(name[-7:-4]) // 2 for name in names(side)} for side in (split.train, split.held_out())]

    train, val = patients()
    assert (len(train), len(val)) == (8, 2) and not train & val
    assert set.intersection(*patients(group_column="none"))
    with pytest.raises(UserError, match="No honest score exists: the 40 labelled images form 2 groups"):
        patients(group_column="label", label_column="label")


def test_the_seed_picks_the_labels_but_never_the_scored_images():
    whole = data([0] * 50 + [1] * 30 + [2] * 3 + [-1] * 5)
    full, few, more, other = (
        labelled_splits(whole, seed=seed, labels_per_class=count) for seed, count in [(0, None), (1, 4), (1, 9), (2, 4)]
    )
    assert names(full.val) == names(few.val) == names(other.val) and not names(full.val) & names(full.train)
    assert np.bincount(full.val.labels).tolist() == [10, 6, 1] and len(full.train) == 66
    assert np.bincount(few.train.labels).tolist() == [4, 4, 2]
    assert names(other.train) != names(few.train) < names(more.train)


def test_val_is_used_as_it_is_unless_it_holds_the_only_labels():
    given = data([0, 1, 2, 2], [2, 0, -1])
    splits = labelled_splits(given, seed=0)
    assert names(splits.train) == names(given.train) and splits.val.labels.tolist() == [2, 0]
    splits = labelled_splits(data([-1] * 9, [0, 1] * 5), seed=0)
    assert (len(splits.train), len(splits.val)) == (8, 2)


def test_another_set_is_matched_by_class_name():
    splits = labelled_splits(data([0, 1, 2]), seed=0, held_out=data([0, 1, 2], classes="czb", seed=1))
    assert splits.train.classes == splits.val.classes == list("abcz")
    assert splits.val.labels.tolist() == [2, 3, 1]
    with pytest.raises(UserError, match="none in common"):
        labelled_splits(data([0, 1]), seed=0, held_out=data([0, 1], classes="xy"))


@pytest.mark.parametrize(
    ("labels", "message"), [([-1] * 4, "two classes"), ([1] * 4, "two classes"), ([0, 1], "No honest score exists")]
)
def test_too_few_labels_are_refused(labels, message):
    with pytest.raises(UserError, match=message):
        labelled_splits(data(labels), seed=0).held_out()


def test_a_few_copies_move_only_themselves():
    labels, groups = np.arange(400) % 4, np.arange(400)
    alone = hold_out(labels, groups, 0.2)
    groups[np.flatnonzero(alone)[-1]] = np.flatnonzero(~alone)[0]
    assert np.flatnonzero(hold_out(labels, groups, 0.2) != alone).tolist() == [np.flatnonzero(alone)[-1]]


def test_a_resumed_run_is_never_scored_on_what_it_has_learned_from():
    whole = data([0, 1] * 40)
    by_image = labelled_splits(whole, seed=0)
    grouped = labelled_splits(whole, seed=0, group_pattern=r"(\d+)\d$", learned=names(by_image.train))
    assert names(grouped.train) == names(by_image.train) and grouped.val is None and grouped.no_score
    others = {name for name in names(whole.all) if name[-1] in "012"}
    assert not names(labelled_splits(whole, seed=0, learned=others).val) & others


def test_a_sample_keeps_the_proportions_and_the_rare_class():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [600, 399, 1]))
    chosen = stratified_sample(labels, 51)
    assert len(set(chosen)) == 51 and np.bincount(labels[chosen]).tolist() == [30, 20, 1]
