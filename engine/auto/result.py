"""The end of a search: choose the parts, score the choice, and write the encoder."""

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.engine.auto import plan, selection
from diptych.engine.auto.search import Searcher
from diptych.engine.evaluation.few_labels import paired_difference
from diptych.engine.inference.building import build_backbone, resolve_frozen
from diptych.engine.store.run.search_file import Candidate
from diptych.engine.store.weights import Weights, joined_file
from diptych.engine.store.weights.base import Joined, Part
from diptych.utils.console import quiet


def choose_and_write(searcher: Searcher) -> None:
    """Collective."""
    search = searcher.search
    labels_n = searcher.probe.labels
    networks = [candidate for candidate in search.candidates if candidate.kind != "pixels"]
    if not networks:
        raise UserError("No candidate gave finite features. Try --precision fp32 in a new --exp_dir.")
    if labels_n is None:
        search.chosen = plan.blind_choice(networks)
        chosen = [candidate for candidate in networks if candidate.name in search.chosen]
        best_single = next((part for part in chosen if part.source == "continued"), chosen[0])
    else:
        search.chosen = dist.on_master(lambda: selection.choose(networks, labels_n))
        search.scores = dist.on_master(lambda: _scores(search.candidates, labels_n))
        chosen = [candidate for candidate in networks if candidate.name in search.chosen]
        plain = [candidate for candidate in networks if candidate.features != "both"]
        best_single = max(plain, key=lambda candidate: candidate.score or 0.0)

    states: dict[str, Weights] = {}

    def standalone(candidate: Candidate) -> Weights:
        """The weights exactly as its network holds them."""
        if candidate.source not in states:
            states[candidate.source] = searcher.weights_of(candidate.source, candidate.kind)
        weights = searcher.probe.complete_weights(states[candidate.source], candidate.size, candidate.features)
        backbone, inputs = resolve_frozen(weights.settings, states[candidate.source], source=None)
        encoder = build_backbone(backbone, inputs, states[candidate.source], seed=0)
        return Weights(candidate.name, weights.settings, dict(encoder.state_dict()), standardized=weights.standardized)

    with quiet():
        parts = [
            Part(standalone(part), part.mean, part.scale, search.chosen[part.name], part.features == "both")
            for part in chosen
        ]
        single = next((part.weights for part in parts if part.weights.origin == best_single.name), None)
        single = single or standalone(best_single)
    joined = Joined(searcher.probe.inputs, parts)
    searcher.folder.write(
        lambda: joined_file.write_joined(searcher.folder.path / joined_file.FILE_NAME, joined, single)
    )


def _scores(candidates: list[Candidate], labels_n: np.ndarray) -> dict[str, float]:
    """For each baseline: its score, the result's gain over it, and the half-width of that gain's 95% interval."""
    answers, drawn_share = selection.nested_answers(candidates, labels_n)
    result = answers.pop("result")
    scores = {"few_label_top1": 100 * float(result.mean())}
    for kind, baseline in answers.items():
        gain, margin = paired_difference(result, baseline, drawn_share)
        scores |= {f"{kind}_top1": 100 * float(baseline.mean()), f"{kind}_gain": gain, f"{kind}_margin": margin}
    return scores
