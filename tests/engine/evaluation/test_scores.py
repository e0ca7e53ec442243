"""The scores, against scikit-learn and against their definitions."""

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score
from sklearn.neighbors import KNeighborsClassifier

from conftest import run_ranks
from diptych.engine.evaluation import neighbours, scores
from diptych.engine.evaluation.features import BLOCK, effective_rank
from diptych.utils.memory import peak_memory_mb

CPU = torch.device("cpu")


def blobs(count, classes=7, width=12, seed=0):
    """Classes that overlap, so that how the votes are counted decides many of the answers."""
    centres_cd = np.random.default_rng(99).normal(size=(classes, width))
    rng = np.random.default_rng(seed)
    labels_n = rng.integers(classes, size=count)
    return centres_cd[labels_n] + 1.5 * rng.normal(size=(count, width)), labels_n


def sklearn_knn(k):
    return KNeighborsClassifier(k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.1))


def test_accuracies_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels_n = rng.choice(8, 300, p=[0.5, 0.2, 0.1, 0.1, 0.05, 0.03, 0.01, 0.01])
    logits_nc = rng.normal(size=(300, 8)) + np.eye(8)[labels_n] * np.linspace(2, 0, 8)
    logits, labels = torch.tensor(logits_nc), torch.tensor(labels_n)
    expected = [100 * top_k_accuracy_score(labels_n, logits_nc, k=k, labels=range(8)) for k in (1, 2, 5)]
    assert scores.calculate_accuracy(logits, labels, (1, 2, 5)) == pytest.approx(expected)
    balanced = 100 * balanced_accuracy_score(labels_n, logits_nc.argmax(1))
    found = scores.classification_scores(scores.top_classes(logits), labels, np.arange(300))
    assert [found[name] for name in ("top1", "top5", "balanced")] == pytest.approx([expected[0], expected[2], balanced])
    assert (found["images"], found["constant_top1"]) == (300, pytest.approx(100 * np.mean(labels_n == 0)))


def test_accuracy_with_ties_fewer_classes_than_k_and_no_images():
    labels = torch.tensor([0, 0, 0, 1])
    assert scores.calculate_accuracy(torch.zeros(4, 2), labels, (1, 5)) == [75.0, 100.0]
    assert scores.calculate_accuracy(torch.zeros(0, 2), labels[:0]) == [0.0]
    ranked, labels = torch.tensor([[0], [1], [2], [2]]), torch.tensor([0, 0, 2, 2])  # no image is of class 1
    assert scores.classification_scores(ranked, labels, np.arange(4))["balanced"] == 75.0


@pytest.mark.parametrize(("size", "k", "piece"), [(30, 30, 7), (500, 1, 500), (500, 50, 1), (777, 200, 100)])
def test_knn_matches_scikit_learn_however_the_bank_arrives(size, k, piece, monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK", 64)  # several blocks of queries and of the bank, some shorter than k
    (bank_nd, labels_n), (queries_qd, _) = blobs(size), blobs(150, seed=1)
    theirs = sklearn_knn(k).fit(bank_nd, labels_n)
    distance_qk, expected_qk = theirs.kneighbors(queries_qd)
    similarity_qk, position_qk = neighbours.nearest(torch.tensor(queries_qd), torch.tensor(bank_nd).split(piece), k)
    np.testing.assert_array_equal(position_qk, expected_qk)
    np.testing.assert_allclose(similarity_qk, 1 - distance_qk, atol=1e-12)
    ranked_qk = neighbours.knn_vote(similarity_qk, torch.tensor(labels_n)[position_qk], 7)
    np.testing.assert_array_equal(ranked_qk[:, 0], theirs.predict(queries_qd))


def test_the_number_of_neighbours_fits_the_bank():
    assert [neighbours.neighbour_count(size) for size in (3, 150, 50_000)] == [1, 15, 200]
    assert [neighbours.neighbour_count(size, 20) for size in (3, 150)] == [3, 20]
    assert neighbours.nearest(torch.eye(2), [torch.eye(2)], 5)[1].tolist() == [[0, 1], [1, 0]]


def search_a_million():
    """Each query is planted once in a bank of 512 MB. Returns where they were found, and the growth of memory."""
    torch.manual_seed(0)
    queries_qd, hay_bd = torch.randn(50, 128), torch.randn(20_000, 128)
    neighbours.nearest(queries_qd, [hay_bd], 20)  # the libraries' own buffers are not the search's
    before = peak_memory_mb(CPU)
    bank = (torch.cat([hay_bd[1:], query_d[None]]) for query_d in queries_qd)
    return neighbours.nearest(queries_qd, bank, 20)[1][:, 0].tolist(), peak_memory_mb(CPU) - before


def test_searching_a_million_vectors_takes_little_memory():
    [(found, grown_mb)] = run_ranks(search_a_million, 1)
    assert found == list(range(19_999, 1_000_000, 20_000))
    assert grown_mb < 100  # all the similarities alone would take 200


@pytest.mark.parametrize("shape", [(40, 9), (9, 40), (BLOCK + 5, 4)])
def test_effective_rank_is_the_entropy_of_the_singular_values(shape):
    features_nd = np.random.default_rng(0).normal(size=shape) * np.arange(1, shape[1] + 1)
    singular = np.linalg.svd(features_nd, compute_uv=False)
    shares = singular / singular.sum()
    assert effective_rank(torch.tensor(features_nd)) == pytest.approx(np.exp(-shares @ np.log(shares)))
    assert effective_rank(torch.tensor(features_nd[:1]).expand(shape)) == pytest.approx(1, abs=1e-4)
    assert effective_rank(torch.zeros(shape)) == 0
