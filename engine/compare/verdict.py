"""Which of the compared weights to use, in plain words."""

from diptych.configs.contenders import PIXELS
from diptych.engine.compare.scoring import Ranking
from diptych.engine.evaluation.verdict import GAIN_THAT_MATTERS, Verdict, images_needed, is_download, judge_difference
from diptych.engine.results import ComparedWeights


def judge_ranking(ranking: Ranking) -> Verdict:
    """The kind is the best encoder's outcome against its closest rival, which may be raw pixels."""
    encoders = [entry for entry in ranking.entries if entry.name != PIXELS]
    pixels = next(entry for entry in ranking.entries if entry.name == PIXELS)
    if not encoders:
        advice = "Give --init_weight weights to set beside them, such as a run folder or hf:facebook/dinov2-small."
        return Verdict("cannot tell", f"Raw pixels score {pixels.top1:.1f}%.", advice=[advice])
    over_pixels = {
        entry.name: judge_difference(entry.over_pixels, entry.over_pixels_margin, ranking.scored_images)
        for entry in encoders
    }
    top = encoders[0]
    if over_pixels[top.name] == "better":
        verdict = _among_encoders(encoders, pixels, ranking.scored_images)
    else:
        verdict = _not_above_pixels(top, pixels, over_pixels[top.name], ranking.scored_images)
    if verdict.kind != "worse" and (worse := [name for name, found in over_pixels.items() if found == "worse"]):
        verdict.headline += f" Worse than raw pixels: {', '.join(worse)}."
    verdict.findings += [
        f"{entry.name} scores {entry.top1:.1f}%, which is {entry.over_pixels:+.1f} ± {entry.over_pixels_margin:.1f} "
        "points against raw pixels."
        for entry in encoders
    ]
    most = max(top.curve)
    leader = max(ranking.entries, key=lambda entry: entry.curve[most])
    if leader is not ranking.entries[0]:
        verdict.findings.append(f"With {most} labels a class, {leader.name} has the highest score instead.")
    return verdict


def _among_encoders(encoders: list[ComparedWeights], pixels: ComparedWeights, scored_images: int) -> Verdict:
    best = encoders[0]
    undecided = [entry for entry in encoders if entry.standing == "too few labels"]
    level = [entry for entry in encoders if entry.standing == "level"]
    rival = (undecided or level or encoders[1:] or [pixels])[0]
    rival_name = "raw pixels" if rival is pixels else rival.name
    figures = f"{best.top1:.1f}% against {rival.top1:.1f}% ({rival.behind_best:+.1f} ± {rival.margin:.1f} points)"
    if undecided:
        verdict = _too_few(f"{best.name} from {rival_name}: {figures}", rival.behind_best, rival.margin, scored_images)
    elif level:
        verdict = Verdict("no better", f"{best.name} is no better than {rival_name}: {figures}.")
        fastest = max([best, *level], key=lambda entry: entry.images_per_second)
        verdict.advice.append(
            f"They differ by less than {GAIN_THAT_MATTERS:g} points, so choose by cost: {fastest.name} is the fastest."
        )
    else:
        verdict = Verdict("better", f"{best.name} is better than {rival_name}: {figures}.")
        verdict.advice.append(f"Use {best.name}: fit a classifier on it with linear, or get its features with embed.")
    downloads = [entry for entry in encoders if is_download(entry.name)]
    if downloads and len(downloads) < len(encoders) and downloads[0].standing != "behind":
        if downloads[0].standing == "too few labels":
            verdict.headline += f" Until then, use the download, {downloads[0].name}."
        else:
            verdict.headline = f"Use the download, {downloads[0].name}. {verdict.headline}"
    return verdict


def _not_above_pixels(top: ComparedWeights, pixels: ComparedWeights, outcome: str, scored_images: int) -> Verdict:
    difference, margin = top.over_pixels, top.over_pixels_margin
    figures = f"{top.top1:.1f}% against {pixels.top1:.1f}% ({difference:+.1f} ± {margin:.1f} points)"
    if outcome == "too few labels":
        return _too_few(f"{top.name} from raw pixels: {figures}", difference, margin, scored_images)
    headline = f"{outcome.capitalize()} than raw pixels: the best of these weights, {top.name}, scores {figures}."
    return Verdict(outcome, headline, advice=["Try other weights, a larger --input_size, or --features layers."])


def _too_few(what: str, difference: float, margin: float, scored_images: int) -> Verdict:
    needed = images_needed(difference, margin, scored_images)
    headline = f"Too few labels to tell {what}. About {needed:,} scored images would do; there are {scored_images:,}."
    advice = "Label more images. If the held-out side already has more than were scored, raise --eval_images."
    return Verdict("too few labels", headline, advice=[advice])
