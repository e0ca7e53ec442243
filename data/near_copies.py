"""Near-copies: one picture saved again with changes, or one thing photographed again.

Each image is compared with the few that look most like it. A pair is accepted if it agrees better than chance allows,
and also far better than the image agrees with its crowd: those of its look-alikes that are too many to all be copies.
So what a data set shares, such as a fixture, a caption or the shape of a shirt, makes no near-copies.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from diptych.data import matching
from diptych.data.look_alikes import find_look_alikes, find_turned_look_alikes
from diptych.data.matching import HALF
from diptych.data.progress import progress_bar
from diptych.data.sketches import SIDE, blank_sketches, turned_sketch

CANDIDATES = 4  # look-alikes that are tried for each image, and in each later round for each group
ROUNDS = 6
MORE_CANDIDATES = 32  # for the images in unusually small groups, where most images have near-copies
MOST_REFUSALS = 2  # of an image's candidates in one round; those that agree best come first
PAIRS_AT_ONCE = 512
LEAST_AGREEMENT, LEAST_MARGIN = 0.3, 0.12  # of the outlines, for a pair to be looked at closely
SMALL_MARGIN, SMALL_PURITY = 0.25, 0.78  # small images need one of these, as outlines are most of their detail
SAME_OUTLINES = 0.97  # a purity at which a pair is looked at however little of the pictures is not flat
SMOOTH_AGREEMENT, SMOOTH_MARGIN = 0.85, 0.45  # of the outlines, which is enough where the only fine detail is noise
LEAST_DETAIL = {SIDE: 0.36, HALF: 0.62}  # by the side at which it is compared; fewer pixels agree more by chance
SURE_AGREEMENT, SURE_DETAIL = 0.96, 0.8
OUTLINES_STAND_OUT, DETAIL_STANDS_OUT = 3, 1.5  # a near-copy's disagreement is this many times less than the crowd's
CROWD_SAMPLES = 2
LEAST_CROWD = 8  # images; fewer may well be all of one thing


class NearCopy(NamedTuple):
    query: int
    original: int
    similarity: float  # up to 1


class _Candidate(NamedTuple):
    query: int
    original: int
    agreement: float
    margin: float
    purity: float
    shift_2: np.ndarray


def find_near_copies(queries: np.ndarray, originals: np.ndarray) -> list[NearCopy]:
    """For each query that has one, a near-copy among the originals. Both are arrays of sketches."""
    if not len(queries) or not len(originals):
        return []
    search = _Search(queries, originals)
    rows, ranks = np.nonzero(search.look_alikes_nk[:, :CANDIDATES] >= 0)
    found: dict[int, NearCopy] = {}
    for candidate in search.screen(rows, search.look_alikes_nk[rows, ranks]):
        if candidate.query not in found and (copy := search.judge(candidate)):
            found[copy.query] = copy
    return sorted(found.values())


def link_near_copies(sketches: np.ndarray, stated: np.ndarray | None = None) -> list[NearCopy]:
    """Just enough pairs to connect each image with its near-copies, and with theirs.

    `stated` has the number of the group that each image is known to be in, or -1. Two such groups are linked only by
    what is surely the same picture.
    """
    if not len(sketches):
        return []
    groups = _GrowingGroups(np.full(len(sketches), -1) if stated is None else stated)
    return _link_upright(sketches, groups) + _link_turned(sketches, groups)


def _link_upright(sketches: np.ndarray, groups: "_GrowingGroups") -> list[NearCopy]:
    search = _Search(sketches, sketches)
    is_untried_nk = search.look_alikes_nk >= 0
    rows, ranks = np.nonzero(is_untried_nk[:, :CANDIDATES])
    links: list[NearCopy] = []
    for _ in range(ROUNDS):
        is_untried_nk[rows, ranks] = False
        pairs_n2 = np.stack([rows, search.look_alikes_nk[rows, ranks]], axis=1)
        _, first = np.unique(pairs_n2.min(axis=1) * len(sketches) + pairs_n2.max(axis=1), return_index=True)
        pairs_n2 = pairs_n2[np.sort(first)]
        pairs_n2 = pairs_n2[groups.numbers[pairs_n2[:, 0]] != groups.numbers[pairs_n2[:, 1]]]
        before, refusals = len(links), Counter[int]()
        for candidate in search.screen(*pairs_n2.T):
            one, other = groups.root(candidate.query), groups.root(candidate.original)
            if one == other or refusals[candidate.query] >= MOST_REFUSALS:
                continue
            if copy := search.judge(candidate, must_be_sure=groups.is_stated[one] and groups.is_stated[other]):
                groups.join(one, other)
                links.append(copy)
            else:
                refusals[candidate.query] += 1
        if len(links) == before:
            break
        groups.flatten()
        grown = np.flatnonzero(np.isin(groups.numbers, groups.numbers[[link.query for link in links[before:]]]))
        is_next_nk = np.zeros_like(is_untried_nk)
        is_next_nk[_closest_outsiders(search, groups.numbers, grown, is_untried_nk)] = True
        # Among parts of one shape, the crop decides which look alike, and the same part may come far down the list.
        sizes = np.bincount(groups.numbers)[groups.numbers]
        is_next_nk[(sizes < np.median(sizes) * 0.8) & ~groups.is_stated[groups.numbers], :MORE_CANDIDATES] = True
        rows, ranks = np.nonzero(is_next_nk & is_untried_nk)
    return links


def _closest_outsiders(
    search: "_Search", numbers: np.ndarray, images: np.ndarray, is_untried_nk: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each group among `images`, its CANDIDATES closest untried look-alikes in other groups, as rows and ranks.

    Where a thing has many pictures, an image's closest may all be of one burst, and hide the other bursts.
    """
    is_open_nk = is_untried_nk[images] & (numbers[search.look_alikes_nk[images]] != numbers[images, None])
    has_open = is_open_nk.any(axis=1)
    rows, ranks = images[has_open], is_open_nk.argmax(axis=1)[has_open]
    order = np.lexsort([-search.similarities_nk[rows, ranks], numbers[rows]])
    owners = numbers[rows[order]]
    chosen = order[np.arange(len(order)) - np.searchsorted(owners, owners) < CANDIDATES]
    return rows[chosen], ranks[chosen]


def _link_turned(sketches: np.ndarray, groups: "_GrowingGroups") -> list[NearCopy]:
    """Mirrored and quarter-turned copies, as augmenting leaves them. They must be sure, as they have 7 chances."""
    images, others, turns = find_turned_look_alikes(sketches)
    groups.flatten()
    is_apart = groups.numbers[images] != groups.numbers[others]
    images, turns = images[is_apart], turns[is_apart]
    turned = blank_sketches(len(images))
    for row, (image, turn) in enumerate(zip(images, turns)):
        turned[row] = turned_sketch(sketches[image], turn)
    links = []
    for row, original, similarity in find_near_copies(turned, sketches):
        one, other = groups.root(images.item(row)), groups.root(original)
        if one != other and similarity >= SURE_DETAIL:
            groups.join(one, other)
            links.append(NearCopy(images.item(row), original, similarity))
    return links


class _GrowingGroups:
    """Disjoint sets, each known by one of its images. They start as the stated groups."""

    def __init__(self, stated: np.ndarray) -> None:
        self.is_stated = stated >= 0
        _, first, inverse = np.unique(stated, return_index=True, return_inverse=True)
        self.numbers = np.where(self.is_stated, first[inverse], np.arange(len(stated)))

    def root(self, image: int) -> int:
        while (parent := self.numbers.item(image)) != image:
            self.numbers[image] = self.numbers[parent]
            image = parent
        return image

    def join(self, one_root: int, other_root: int) -> None:
        self.numbers[other_root] = one_root
        self.is_stated[one_root] |= self.is_stated[other_root]

    def flatten(self) -> None:
        """Afterwards `numbers` has each image's root."""
        while not np.array_equal(parents := self.numbers[self.numbers], self.numbers):
            self.numbers = parents


class _Search:
    def __init__(self, queries: np.ndarray, originals: np.ndarray) -> None:
        self.queries, self.originals = queries, originals
        self.look_alikes_nk, self.similarities_nk = find_look_alikes(queries, originals)
        thumbnails = originals["thumbnail"]
        self.outline = lru_cache(8192)(lambda row: matching.outline_spectrum(thumbnails[row]))
        self.detail = lru_cache(2048)(
            lambda row, side: matching.detail_spectrum(matching.at_side(thumbnails[row], side))
        )
        usable = np.flatnonzero(originals["side"])
        self.typical = usable[len(usable) // 10 :: max(1, len(usable) // 5)][:5].tolist()

    def query_outline(self, row: int) -> np.ndarray:
        if self.queries is self.originals:
            return self.outline(row)
        return matching.outline_spectrum(self.queries["thumbnail"][row])

    def screen(self, queries: np.ndarray, originals: np.ndarray) -> Iterator[_Candidate]:
        """Those of these pairs whose outlines agree somewhat."""
        with progress_bar("Comparing look-alikes", len(queries)) as progress:
            for start in range(0, len(queries), PAIRS_AT_ONCE):
                firsts, seconds = (rows[start : start + PAIRS_AT_ONCE].tolist() for rows in (queries, originals))
                match = matching.match_outlines(
                    np.array([self.query_outline(row) for row in firsts]),
                    np.array([self.outline(row) for row in seconds]),
                )
                agrees = (match.agreement >= LEAST_AGREEMENT) & (match.margin >= LEAST_MARGIN)
                is_same = (match.purity >= SAME_OUTLINES) & (match.margin >= LEAST_MARGIN * match.agreement)
                promising = np.flatnonzero(agrees | is_same)
                for pair in promising[np.argsort(-match.agreement[promising], kind="stable")]:
                    yield _Candidate(firsts[pair], seconds[pair], *(values[pair] for values in match))
                progress.update(len(firsts))

    def judge(self, candidate: _Candidate, must_be_sure: bool = False) -> NearCopy | None:
        similarity = self._by_outlines(candidate, must_be_sure) or self._by_detail(candidate, must_be_sure)
        return NearCopy(candidate.query, candidate.original, min(similarity, 1.0)) if similarity else None

    def _by_outlines(self, candidate: _Candidate, must_be_sure: bool) -> float | None:
        agreement = float(candidate.agreement)
        if agreement < (SURE_AGREEMENT if must_be_sure else SMOOTH_AGREEMENT) or candidate.margin < SMOOTH_MARGIN:
            return None
        own_nhw = self.query_outline(candidate.query)[None]

        def stands_out_from(row: int) -> bool:
            usual = matching.match_outlines(own_nhw, self.outline(row)[None]).agreement.item()
            return (1 - agreement) * OUTLINES_STAND_OUT <= 1 - usual

        return agreement if self._stands_out(candidate, stands_out_from, not must_be_sure) else None

    def _by_detail(self, candidate: _Candidate, must_be_sure: bool) -> float | None:
        query, original = self.queries[candidate.query], self.originals[candidate.original]
        side = SIDE if min(query["side"], original["side"]) >= 0.75 * SIDE else HALF
        if side == HALF and candidate.margin < SMALL_MARGIN and candidate.purity < SMALL_PURITY:
            return None
        first_hw, second_hw = (matching.at_side(each["thumbnail"], side) for each in (query, original))
        aligned_hw = matching.align(first_hw, second_hw, candidate.shift_2)
        is_one_set = self.queries is self.originals
        own_hw = self.detail(candidate.query, side) if is_one_set else matching.detail_spectrum(first_hw)
        detail = matching.match_details(own_hw, matching.detail_spectrum(aligned_hw))
        is_sure = detail >= SURE_DETAIL
        # A plain background leaves fewer pixels to agree by chance.
        is_enough = detail * matching.varied_share(query["thumbnail"]) ** 0.5 >= LEAST_DETAIL[side]
        if not is_sure and (must_be_sure or not is_enough):
            return None

        def stands_out_from(row: int) -> bool:
            return (1 - detail) * DETAIL_STANDS_OUT <= 1 - matching.match_details(own_hw, self.detail(row, side))

        return detail if self._stands_out(candidate, stands_out_from, is_sure and not must_be_sure) else None

    def _stands_out(self, candidate: _Candidate, stands_out_from: Callable[[int], bool], is_strong: bool) -> bool:
        """A strong match need only stand out from most of the data: its crowd may be copies, as in a still video."""
        look_alikes = [
            row for row in self.look_alikes_nk[candidate.query].tolist() if row not in (-1, candidate.original)
        ]
        if len(look_alikes) < LEAST_CROWD or all(map(stands_out_from, look_alikes[-CROWD_SAMPLES:])):
            return True
        return is_strong and sum(map(stands_out_from, self.typical)) > len(self.typical) / 2
