"""Masks that lie in the same folder as their images, under nearly the same name."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from diptych.data.decoding.formats import suffix_of
from diptych.data.sources.layout.bands import is_band_name
from diptych.data.sources.layout.content import are_masks_of
from diptych.data.sources.layout.pairing import sample_key, stem_of, tokens_of
from diptych.data.sources.layout.tree import Folder, Parts, count_images
from diptych.data.sources.layout.words import MASK_WORDS, is_mask_name
from diptych.data.sources.stores import Store

Pairs = list[tuple[int, int]]  # the rows of a mask and of its image
MAX_LOOKS = 8  # kinds of file whose pixels are looked at, the commonest first
_GLANCE = 48  # names
_COMMON = 0.1  # a marker such as _mask is believed without a look if this share of the images has such a twin
# Of two files that differ only in their ending, the later one here is the likelier mask.
_ENDINGS = ("tif", "tiff", "bmp", "png", "gif", "npy")
_MASK_ROOTS = [word for word in MASK_WORDS if not any(other != word and other in word for other in MASK_WORDS)]
_TAIL = re.compile(r"[-_. ]+(?=[^\W\d_])")


@dataclass
class Masks:
    rows: set[int] = field(default_factory=set)
    pairs: Pairs = field(default_factory=list)
    doubts: dict[int, str] = field(default_factory=dict)  # warnings about what stays among the images, by a row of it


def find_masks_beside(folders: list[Folder], store: Store, masks: Masks) -> None:
    """A marker is what sets a mask's name apart from its image's: `_mask`, or only the ending, as in `.png`."""
    twins: dict[str, Pairs] = defaultdict(list)
    marked: dict[str, list[int]] = defaultdict(list)  # by marker, also the files that have no image
    for folder in folders:
        _collect_twins(folder, twins, marked)
    total = count_images(folders)
    for number, (marker, pairs) in enumerate(sorted(twins.items(), key=lambda item: -len(item[1]))):
        pairs = [pair for pair in pairs if masks.rows.isdisjoint(pair)]
        if not pairs or is_band_name(marker.strip("-_. ")):  # a dim channel may look like a mask
            continue
        is_ending = marker.startswith("*.")
        says_mask = marker == "*.npy" or (not is_ending and is_mask_name(marker))
        is_masks = says_mask and len(pairs) >= _COMMON * (total - len(masks.rows) - len(pairs))
        if not is_masks and number < MAX_LOOKS and (says_mask or len(pairs) > 1):
            swapped = [(image, mask) for mask, image in pairs]
            is_masks = are_masks_of(store, pairs)
            if not is_masks and not says_mask and are_masks_of(store, swapped):
                is_masks, pairs = True, swapped
        if is_masks:
            masks.pairs += pairs
            masks.rows.update(mask for mask, _ in pairs)
            orphans = set(marked[marker]) - {row for pair in pairs for row in pair}
            masks.rows.update(orphans if len(orphans) <= len(pairs) else ())
        elif number < MAX_LOOKS and (says_mask or (is_ending and len(pairs) >= _COMMON * total)):
            mask, image = (store.index.name(row) for row in pairs[0])
            masks.doubts[pairs[0][0]] = (
                f"{len(pairs):,} files are read as pictures although each is named like another, as {mask} is like "
                f"{image}. If they are masks or copies, leave them out with --exclude, such as "
                f"--exclude '{marker if is_ending else f'*{marker.split()[0]}*'}'."
            )


def _collect_twins(folder: Folder, twins: dict[str, Pairs], marked: dict[str, list[int]]) -> None:
    stems = list(map(stem_of, folder.files))
    everything = "/".join(stems).lower()
    has_mask_words = any(root in everything for root in _MASK_ROOTS)
    ordered = sorted(stems)
    main_tail = "" if has_mask_words else _main_tail(ordered[:_GLANCE])
    if main_tail:
        stems = [stem.removesuffix(main_tail) for stem in stems]
    elif not has_mask_words and not any(map(str.startswith, ordered[1:], ordered)):
        return  # as most folders do, at little cost

    by_stem: dict[str, int] = {}
    order = list(range(len(stems)))
    if len(set(stems)) < len(stems):
        order.sort(key=lambda at: _ending_rank(folder.files[at]))
    namesakes = [at for at in order if by_stem.setdefault(stems[at], folder.rows[at]) != folder.rows[at]]
    by_key: dict[Parts, int] = {}
    if has_mask_words:
        by_key = {sample_key(stem): row for stem, row in by_stem.items() if MASK_WORDS.isdisjoint(tokens_of(stem))}

    done: dict[int, str] = {}  # the marker of each file that has found its image
    own_marked = defaultdict(list)
    for at, (stem, row) in enumerate(zip(stems, folder.rows)):
        # x_mask beside x; failing that, x_mask beside x_img, or mask_x beside img_x.
        cuts = [cut.start() for cut in _TAIL.finditer(stem)]
        cut = next((cut for cut in reversed(cuts) if stem[:cut] in by_stem), None)
        words = _mask_words(stem if cut is None else stem[cut:]) if has_mask_words else ""
        if cut is not None:
            done[at] = words or re.sub(r"\d{3,}", "", stem[cut:])
            twins[done[at]].append((row, by_stem[stem[:cut]]))
        elif words and (image := by_key.get(sample_key(stem))) is not None:
            done[at] = words
            twins[words].append((row, image))
        if words:
            own_marked[words].append(row)
    for marker in own_marked.keys() & done.values():
        marked[marker] += own_marked[marker]
    for at in namesakes:
        if at not in done:
            twins[f"*.{folder.files[at].rpartition('.')[2]}"].append((folder.rows[at], by_stem[stems[at]]))


def _main_tail(stems: list[str]) -> str:
    """Where each sample has two files, such as 7_input and 7_target, the ending of the first kind."""
    tails = Counter(match[0] for stem in stems if (match := re.search(r"[-_.][^\W\d_]+$", stem)))
    if len(tails) != 2:
        return ""
    samples = {stem.removesuffix(tail) for stem in stems for tail in tails if stem.endswith(tail)}
    in_pairs = tails.total() == len(stems) and 2 * len(samples) <= len(stems) + 1
    return min(tails) if in_pairs and not any(is_band_name(tail[1:]) for tail in tails) else ""


def _mask_words(text: str) -> str:
    return " ".join(token for token in tokens_of(text) if token in MASK_WORDS) if is_mask_name(text) else ""


def _ending_rank(file: str) -> int:
    suffix = suffix_of(file)
    return _ENDINGS.index(suffix) if suffix in _ENDINGS else -1
