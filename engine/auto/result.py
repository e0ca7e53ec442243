"""The encoder of a search: choose the parts, score the choice, and join them."""

import dataclasses

from diptych import dist
from diptych.configs.errors import UserError
from diptych.engine.auto import plan, selection
from diptych.engine.auto.search import Searcher
from diptych.engine.evaluation import few_labels
from diptych.engine.evaluation.intervals import paired_difference
from diptych.engine.evaluation.scores import prefixed
from diptych.engine.inference.building import standalone
from diptych.engine.store.run.search_file import Candidate
from diptych.engine.store.weights import Weights
from diptych.engine.store.weights.base import Joined, Part
from diptych.utils.console import quiet


def choose_parts(searcher: Searcher) -> None:
    """Collective."""
    search = searcher.search
    known = searcher.trials.known
    networks = [candidate for candidate in search.candidates if candidate.kind != "pixels"]
    if not networks:
        raise UserError("No candidate gave finite features. Try --precision fp32 in a new --exp_dir.")
    if known is None:
        search.chosen = plan.blind_choice(networks)
    else:
        search.chosen = dist.on_master(lambda: selection.choose(networks, known))
        search.scores = dist.on_master(lambda: _scores(search.candidates, known))


def join_parts(searcher: Searcher, chosen: selection.Repeats) -> Weights:
    """Collective."""
    candidates = searcher.search.candidates
    used = [candidate for candidate in candidates if candidate.name in chosen]
    if searcher.trials.known is None:
        best_single = next((part for part in used if part.source == "continued"), used[0])
    else:
        plain = [candidate for candidate in candidates if candidate.kind != "pixels" and candidate.features != "both"]
        best_single = max(plain, key=lambda candidate: candidate.score or 0.0)
    states: dict[str, Weights] = {}

    def weights_of(candidate: Candidate) -> Weights:
        if candidate.source not in states:
            states[candidate.source] = searcher.weights_of(candidate.source, candidate.kind)
        flags = searcher.trials.complete_weights(states[candidate.source], candidate.size, candidate.features).settings
        return dataclasses.replace(standalone(flags, states[candidate.source], source=None), origin=candidate.name)

    with quiet():
        parts = [
            Part(weights_of(part), part.mean, part.scale, chosen[part.name], part.features == "both") for part in used
        ]
        single = next((part.weights for part in parts if part.weights.origin == best_single.name), None)
        single = single or weights_of(best_single)
    return dataclasses.replace(single, joined=Joined(searcher.trials.inputs, parts))


def _scores(candidates: list[Candidate], known: selection.Labels) -> dict[str, float]:
    """The result's score, and for each baseline: its own, the result's gain over it, and that gain's margin."""
    answers, drawn_share = selection.nested_answers(candidates, known)
    result = answers.pop("result")
    scores = prefixed("few_label", few_labels.summarise(result, *known))
    for kind, baseline in answers.items():
        own = few_labels.summarise(baseline, *known)
        scores |= {f"{kind}_{name}": own[name] for name in ("top1", "top1_low", "top1_high")}
        scores[f"{kind}_gain"], scores[f"{kind}_margin"] = paired_difference(
            result, baseline, known.groups_n, drawn_share
        )
    return scores
