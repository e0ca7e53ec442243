"""How auto chooses and scores, on synthetic features with known answers."""

from pathlib import Path

import numpy as np
import pytest
import torch

from diptych.engine.auto import plan, selection
from diptych.engine.auto.report import judge_search
from diptych.engine.evaluation.few_labels import kernel
from diptych.engine.store.run.search_file import Candidate, Search

LABELS = np.repeat(np.arange(4), 30)
KNOWN = selection.Labels(LABELS, np.arange(120))


def candidate(source, signal, seed, width=32, kind="trained", labels=LABELS):
    """Each class has a mean of its own, `signal` times as large as the noise. Returns its features too."""
    rng = np.random.default_rng(seed)
    features = torch.tensor(signal * rng.normal(size=(4, width))[labels] + rng.normal(size=(len(labels), width)))
    found = Candidate(source, kind, 32, "last", 1.0, features.mean(0), features.std(0), kernel(features, slice(None)))
    return found, features


def test_equals_are_joined_and_noise_is_left_out():
    (first, _), (second, _), (noise, _) = candidate("a", 0.35, 1), candidate("b", 0.35, 2), candidate("noise", 0, 3)
    for entry in (first, second, noise):
        entry.score = selection.cross_validated(entry.kernel, KNOWN)
    assert selection.choose([first, second, noise], KNOWN).keys() == {first.name, second.name}


def chosen_sources(*candidates):
    for entry in candidates:
        entry.score = selection.cross_validated(entry.kernel, KNOWN)
    chosen = selection.choose(candidates, KNOWN)
    return [(entry.source, entry.size) for entry in candidates if entry.name in chosen]


def test_a_frozen_network_is_joined_only_if_it_adds_something():
    trained = candidate("continued", 0.35, 1)[0]
    alike, other = (candidate("download", 0.35, seed, kind="download")[0] for seed in (1, 2))
    assert len(chosen_sources(alike, trained)) == 1 and len(chosen_sources(other, trained)) == 2


def test_a_cheap_frozen_network_need_not_prove_itself_on_few_labels():
    trained, alike = candidate("continued", 0.35, 1)[0], candidate("download", 0.35, 1, kind="download")[0]
    alike.images_per_sec = 10 * trained.images_per_sec
    assert len(chosen_sources(alike, trained)) == 2


@pytest.mark.parametrize(("lead", "form"), [(1.5, "both"), (5.0, "last")])
def test_one_form_of_a_trained_network_replaces_both_only_if_it_leads_by_more_than_chance(lead, form):
    last, both = (candidate("continued", 0.35, 1)[0] for _ in range(2))
    both.features, both.score = "both", selection.cross_validated(both.kernel, KNOWN)
    last.score = both.score + lead
    assert list(selection.choose([last, both], KNOWN)) == [{"both": both, "last": last}[form].name]


def test_a_trained_network_joins_from_further_behind_than_a_frozen_one():
    for kind, parts in (("trained", 2), ("download", 1)):
        first, second = candidate("continued", 0.4, 1)[0], candidate("other", 0.3, 2, kind=kind)[0]
        first.score, second.score = 70.0, 55.0
        assert len(selection.choose([first, second], KNOWN)) == parts


def test_the_start_of_a_continued_network_joins_it_only_at_its_size():
    trained, same_size, larger = (
        candidate("continued", 0.35, 1)[0],
        *(candidate("download", signal, 2, kind="download")[0] for signal in (0.35, 0.38)),
    )
    trained.start, larger.size = "download", 64
    assert chosen_sources(same_size, larger, trained) == [("download", 32), ("continued", 32)]


@pytest.mark.parametrize(("second_score", "continued"), [(41.0, "first"), (45.0, "second")])
def test_the_first_network_is_continued_unless_another_is_clearly_ahead(second_score, continued):
    frozen = [candidate(source, 0, 0, kind="download")[0] for source in ("first", "second")]
    frozen[0].score, frozen[1].score = 40.0, second_score
    assert plan.network_to_continue(frozen).source == continued


@pytest.mark.parametrize(("score", "is_hopeless"), [(60.0, True), (75.0, False), (None, False)])
def test_a_network_far_behind_is_not_tried_at_a_larger_size(score, is_hopeless):
    frozen = [candidate(source, 0, 0, kind="download")[0] for source in ("first", "second")]
    frozen[0].score, frozen[1].score = score and 80.0, score
    assert plan.is_hopeless("second", frozen) == is_hopeless and not plan.is_hopeless("untried", frozen)


def test_repeating_a_part_gives_the_kernel_that_was_scored_and_the_share_that_was_meant():
    (wide, wide_nd), (narrow, narrow_nd) = candidate("a", 0.3, 1, width=120), candidate("b", 0.3, 2, width=10)
    repeats = selection.to_repeats({wide.name: 1.0, narrow.name: 0.5}, [wide, narrow])
    assert repeats == {wide.name: 1, narrow.name: 6}
    joined = torch.cat([wide_nd, narrow_nd.repeat(1, 6)], 1)
    torch.testing.assert_close(selection.joined_kernel(repeats, [wide, narrow]), kernel(joined, slice(None)))


def test_the_best_of_many_useless_candidates_is_reported_at_chance():
    flattered, reported = [], []
    for trial in range(4):
        noise = [candidate("one network", 0, 100 * trial + n, kind="download")[0] for n in range(12)]
        for size, entry in enumerate(noise):
            entry.size = size
        flattered.append(max(selection.cross_validated(entry.kernel, KNOWN) for entry in noise))
        reported.append(100 * selection.nested_answers(noise, KNOWN)[0]["result"].mean())
    assert np.mean(flattered) > 28 and abs(np.mean(reported) - 25) < 2.5


def test_copies_of_images_whose_labels_mean_nothing_score_at_chance():
    groups = np.repeat(np.arange(40), 3)
    memory, _ = candidate("a", 0, 0, labels=groups % 4)
    memory.kernel = memory.kernel[groups * 3][:, groups * 3]
    by_image, by_group = (selection.Labels(groups % 4, kept_whole) for kept_whole in (np.arange(120), groups))
    assert (
        selection.cross_validated(memory.kernel, by_image)
        > 55
        > 40
        > selection.cross_validated(memory.kernel, by_group)
    )
    assert selection.nested_answers([memory], by_group)[0]["result"].mean() < 0.4


@pytest.mark.parametrize(
    ("download", "pixels", "chosen", "kind", "words"),
    [
        ((6, 3), (40, 5), "trained", "better", "Better than the best frozen download: 80.0% against 74.0%"),
        ((0, 2), (40, 5), "trained", "no better", "Use the download"),
        ((0, 1), (40, 5), "download", "no better", "Use the download: nothing beat"),
        ((16.7, 23), (40, 25), "trained", "too few labels", "labelled images would do"),
        ((9, 3), (-8, 4), "trained", "worse", "Worse than raw pixels"),
    ],
)
def test_the_verdict_leads_with_the_users_other_choice(download, pixels, chosen, kind, words):
    scores = {"few_label_top1": 80.0}
    for name, (gain, margin) in {"download": download, "pixels": pixels}.items():
        scores |= {f"{name}_top1": 80.0 - gain, f"{name}_gain": gain, f"{name}_margin": margin}
    candidates = {kind: candidate("scratch", 0, 0, kind=kind)[0] for kind in ("download", "trained")}
    candidates["download"].source = "hf:x"
    search = Search({}, candidates=list(candidates.values()), chosen={candidates[chosen].name: 1}, scores=scores)
    search.probe, search.finished = {"labels": LABELS.tolist()}, True
    verdict = judge_search(Path("run"), search)
    assert verdict.kind == kind and words in verdict.headline
