"""The end of a search: choose the parts, score the choice, and write the encoder."""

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
from diptych.engine.store.weights.model_file import JOINED, write_model
from diptych.utils.console import quiet


def choose_and_write(searcher: Searcher) -> None:
    """Collective."""
    search = searcher.search
    known = searcher.trials.known
    networks = [candidate for candidate in search.candidates if candidate.kind != "pixels"]
    if not networks:
        raise UserError("No candidate gave finite features. Try --precision fp32 in a new --exp_dir.")
    if known is None:
        search.chosen = plan.blind_choice(networks)
        best_single = next((part for part in search.parts if part.source == "continued"), search.parts[0])
    else:
        search.chosen = dist.on_master(lambda: selection.choose(networks, known))
        search.scores = dist.on_master(lambda: _scores(search.candidates, known))
        plain = [candidate for candidate in networks if candidate.features != "both"]
        best_single = max(plain, key=lambda candidate: candidate.score or 0.0)

    states: dict[str, Weights] = {}

    def weights_of(candidate: Candidate) -> Weights:
        if candidate.source not in states:
            states[candidate.source] = searcher.weights_of(candidate.source, candidate.kind)
        flags = searcher.trials.complete_weights(states[candidate.source], candidate.size, candidate.features).settings
        return dataclasses.replace(standalone(flags, states[candidate.source], source=None), origin=candidate.name)

    with quiet():
        parts = [
            Part(weights_of(part), part.mean, part.scale, search.chosen[part.name], part.features == "both")
            for part in search.parts
        ]
        single = next((part.weights for part in parts if part.weights.origin == best_single.name), None)
        single = single or weights_of(best_single)
    encoder = dataclasses.replace(single, joined=Joined(searcher.trials.inputs, parts))
    searcher.folder.write(lambda: write_model(searcher.folder.path / JOINED, encoder))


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
