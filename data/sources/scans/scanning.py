"""One index for one plan: list the files, then let the layout rules say what they mean."""

import os
from collections.abc import Sequence

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import suffix_of
from diptych.data.sources.containers.archives import list_archives
from diptych.data.sources.containers.folders import list_tree, relative_name
from diptych.data.sources.containers.kinds import PARQUET_SUFFIX
from diptych.data.sources.containers.listing import Listing
from diptych.data.sources.containers.parquet import list_parquet
from diptych.data.sources.containers.sidecars import drop_companions
from diptych.data.sources.group_ids import NO_GROUP, repeat_the_labels
from diptych.data.sources.index import Index
from diptych.data.sources.layout.arrange import arrange
from diptych.data.sources.layout.selection import matching
from diptych.data.sources.options import Options
from diptych.data.sources.scans.lists import list_table
from diptych.data.sources.scans.paths import Plan
from diptych.data.sources.tables.formats import import_pyarrow

MAX_PREVIEWS = 100  # with more loose images than this, the archives beside them are not even opened
_MAX_TEASERS = 10


def scan(plan: Plan, options: Options) -> Index:
    listing = _list(plan, options)
    index = arrange(listing, options)
    drop_companions(index, options)
    if listing.groups_may_be_labels and repeat_the_labels(index.arrays["groups"], index.arrays["labels"]):
        index.arrays["groups"] = np.full(len(index), NO_GROUP, np.int64)
    index.meta["groups_from"] = listing.groups_from
    return index


def _list(plan: Plan, options: Options) -> Listing:
    if plan.kind == "list":
        return list_table(plan.paths[0], options)
    is_one_folder = plan.kind == "tree" and len(plan.paths) == 1
    root = plan.paths[0] if is_one_folder else os.path.commonpath([os.path.dirname(path) for path in plan.paths])
    if plan.kind in ("archives", "parquet"):
        return _list_bundles(root, plan.paths, options)
    return _loose_or_bundled(root, *list_tree(root, plan.paths), options)


def _list_bundles(root: str, paths: Sequence[str], options: Options) -> Listing:
    return (list_parquet if suffix_of(paths[0]) == PARQUET_SUFFIX else list_archives)(root, paths, options)


def _loose_or_bundled(root: str, loose: Listing, bundles: list[str], options: Options) -> Listing:
    """A few pictures beside shards are previews. An archive beside many images is what they were unpacked from."""
    for pattern in options.exclude:
        excluded = matching(pattern, [relative_name(path, root) for path in bundles], root)
        for path in (path for path, is_excluded in zip(bundles, excluded) if is_excluded):
            loose.index.leave_out(1, "archive", "matched by --exclude, and not opened", relative_name(path, root))
        bundles = [path for path, is_excluded in zip(bundles, excluded) if not is_excluded]

    count = len(loose.index)
    listing, used = loose, list[str]()
    for paths in _in_order_of_trial(bundles):
        if count > MAX_PREVIEWS and len(paths) <= count:
            continue
        if suffix_of(paths[0]) == PARQUET_SUFFIX and count <= _MAX_TEASERS:
            import_pyarrow()  # or a repository's teaser would be read in place of its data
        try:
            bundled = _list_bundles(root, paths, options)
        except UserError:
            if count:  # which can be read, and the message below names the files
                continue
            raise
        if len(bundled.index) > 2 * count or len(paths) > count:
            listing, used = bundled, paths
            if len(bundled.index):
                break
    if listing is not loose:
        listing.index.also_watch(loose.index)
        listing.other_tables += loose.other_tables
        for reason, (number, unit, example) in loose.index.meta.get("left_out", {}).items():
            listing.index.leave_out(number, unit, reason, example)
        if count:
            listing.index.note(
                f"In {root}, using the images in {len(used):,} files such as {relative_name(used[0], root)}, and "
                f"leaving out {count:,} loose ones. To use those instead, --exclude these files."
            )
    if unused := sorted(set(bundles) - set(used)):
        listing.index.note(
            f"Leaving out {len(unused):,} archives or Parquet files, such as {unused[0]}; name them to use them."
        )
    return listing


def _in_order_of_trial(bundles: list[str]) -> list[list[str]]:
    """One kind is read: tars, else Parquet, else zips. The last are compressed tars, to say why they cannot be."""
    endings = (".tar", f".{PARQUET_SUFFIX}", ".zip")
    groups = [[path for path in bundles if path.lower().endswith(ending)] for ending in endings]
    return [paths for paths in groups if paths] or ([bundles] if bundles else [])
