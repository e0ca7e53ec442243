"""Masks that lie in the same folder as their images, under nearly the same name."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from diptych.data.decoding.formats import suffix_of
from diptych.data.sources.layout.bands import is_band_name
from diptych.data.sources.layout.content import are_masks_of, look_like_masks
from diptych.data.sources.layout.pairing import keys_of_image, sample_key, shape_of, stem_of, tokens_of
from diptych.data.sources.layout.tree import Folder, Parts, count_images
from diptych.data.sources.stores import Store
from diptych.data.sources.words import IMAGE_WORDS, MASK_WORDS, is_mask_name

Pairs = list[tuple[int, int]]  # the rows of a mask and of its image
MAX_LOOKS = 8  # kinds of file whose pixels are looked at in vain, the commonest first
_GLANCE = 48  # names
_COMMON = 0.1  # a marker such as _mask is believed without a look if this share of the images has such a twin
# Of two files that differ only in their ending, the later one here is the likelier mask.
_ENDINGS = ("tif", "tiff", "bmp", "png", "gif", "npy")
_MASK_ROOTS = [word for word in MASK_WORDS if not any(other != word and other in word for other in MASK_WORDS)]
_TAIL = re.compile(r"[-_. ]+(?=[^\W_]|\(\d)")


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
    misses = 0
    for marker, pairs in sorted(twins.items(), key=lambda item: -len(item[1])):
        pairs = [pair for pair in pairs if masks.rows.isdisjoint(pair)]
        if not pairs or is_band_name(marker.strip("-_. ")):  # a dim channel may look like a mask
            continue
        is_ending = marker.startswith("*.")
        says_mask = marker == "*.npy" or (not is_ending and is_mask_name(marker))
        is_masks = says_mask and len(pairs) >= _COMMON * (total - len(masks.rows) - len(pairs))
        may_look = misses < MAX_LOOKS
        if not is_masks and may_look and (says_mask or len(pairs) > 1 or masks.rows):
            swapped = [(image, mask) for mask, image in pairs]
            is_masks = are_masks_of(store, pairs)
            if not is_masks and not says_mask and are_masks_of(store, swapped):
                is_masks, pairs = True, swapped
            misses += not is_masks
        if is_masks:
            masks.pairs += pairs
            masks.rows.update(mask for mask, _ in pairs)
            orphans = set(marked[marker]) - {row for pair in pairs for row in pair}
            masks.rows.update(orphans if len(orphans) <= len(pairs) else ())
        elif may_look and (says_mask or (is_ending and len(pairs) >= _COMMON * total)):
            mask, image = (store.index.name(row) for row in pairs[0])
            masks.doubts[pairs[0][0]] = (
                f"{len(pairs):,} files are read as pictures although each is named like another, as {mask} is like "
                f"{image}. If they are masks or copies, leave them out with --exclude, such as "
                f"--exclude '{marker if is_ending else f'*{marker.split()[0]}*'}'."
            )
    _add_twins_of_masks(twins, store, masks)


def _add_twins_of_masks(twins: dict[str, Pairs], store: Store, masks: Masks) -> None:
    """x_leaf_2.png is named after x_leaf.png, which has turned out to be a mask of x.jpg."""
    image_of = dict(masks.pairs)
    for pairs in twins.values():
        found = [(twin, image_of[mask]) for twin, mask in pairs if mask in image_of and twin not in masks.rows]
        if found and look_like_masks(store, [twin for twin, _ in found]):
            masks.pairs += found
            masks.rows.update(twin for twin, _ in found)
            image_of.update(found)


def _collect_twins(folder: Folder, twins: dict[str, Pairs], marked: dict[str, list[int]]) -> None:
    stems = list(map(stem_of, folder.files))
    everything = "/".join(stems).lower()
    has_mask_words = any(root in everything for root in _MASK_ROOTS)
    ordered = sorted(stems)
    if len(own_names := IMAGE_WORDS.intersection(stems)) == 1:  # a sample's folder: image.png, apple.png, leaf.png
        [own_name] = own_names
        stems = [stem if stem.startswith(own_name) else f"{own_name}_{stem}" for stem in stems]
    elif main_tail := _image_tail(ordered) or ("" if has_mask_words else _main_tail(ordered[:_GLANCE])):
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
    shapes = set(map(shape_of, by_key))

    done: dict[int, str] = {}  # the marker of each file that has found its image
    own_marked = defaultdict(list)
    marked_stems = set()
    for at in sorted(range(len(stems)), key=lambda at: len(stems[at])):
        # x_mask and x_mask_1 beside x; failing that, x_mask beside x_sat, or mask_x beside img_x.
        stem, row = stems[at], folder.rows[at]
        cuts = [cut.start() for cut in _TAIL.finditer(stem) if stem[: cut.start()] not in marked_stems]
        cut = next((cut for cut in reversed(cuts) if stem[:cut] in by_stem), None)
        words = _mask_words(stem if cut is None else stem[cut:]) if has_mask_words else ""
        if cut is not None:
            tail = stem[cut:]
            done[at] = words or (tail if is_band_name(tail.strip("-_. ")) else re.sub(r"\d+", "0", tail))
            twins[done[at]].append((row, by_stem[stem[:cut]]))
        elif (
            words
            and (key := next(filter(by_key.__contains__, keys_of_image(sample_key(stem), shapes)), None)) is not None
        ):
            done[at] = words
            twins[words].append((row, by_key[key]))
        if words:
            own_marked[words].append(row)
            marked_stems.update([stem] if at in done else [])
    for marker in own_marked.keys() & done.values():
        marked[marker] += own_marked[marker]
    for at in namesakes:
        if at not in done:
            twins[f"*.{folder.files[at].rpartition('.')[2]}"].append((folder.rows[at], by_stem[stems[at]]))


def _image_tail(stems: list[str]) -> str:
    """`_img`, where the images are 7_img and their companions 7_apple and 7_leaf."""
    tails = {match[0] for stem in stems[:_GLANCE] if (match := re.search(r"[-_.][^\W\d_]+$", stem))}
    found = [tail for tail in tails if tail[1:].lower() in IMAGE_WORDS]
    if len(found) != 1:
        return ""
    return found[0] if len({stem.removesuffix(found[0]) for stem in stems}) == len(set(stems)) else ""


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
