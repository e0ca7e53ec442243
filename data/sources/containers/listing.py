"""What a scan hands to the layout rules."""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, field

from diptych.data.sources.index import Index

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # labels beside images, as on the Hub
# The files in which labelling tools and data sets name the classes of their masks, the most telling first.
CLASS_LISTS = (
    *("label_names.txt", "class_names.txt", "labelmap.txt", "label_map.txt", "_classes.csv", "class_dict.csv"),
    *("label_class_dict.csv", "classes.csv", "label_colors.txt", "label_colours.txt", "id2label.json"),
    *("classes.json", "labelmap.json", "dataset.json", "classes.txt", "labels.txt", "codes.txt"),
)
OUTPUT_MARKER = ".diptych-output"
# Any one of these names may be a stray file among a class's images. Only a whole set marks one of our own folders.
_OUTPUT_SIGNS = (
    {OUTPUT_MARKER},
    {"stdout_backup.txt", "stderr_backup.txt"},
    {"config.yaml", "checkpoint.pth", "metrics.jsonl"},
)
OUTPUT_NAMES = frozenset(name for names in _OUTPUT_SIGNS for name in names)


@dataclass
class Listing:
    """Every image file of a source, masks included, with only the labels and splits that the source itself states.

    A row whose `is_mask` column is set is a mask of the last image before it.
    """

    index: Index
    _: KW_ONLY
    labels_from: str = ""  # as the account words it; empty if the source states none
    splits_from: str = ""
    groups_from: str = ""
    groups_may_be_labels: bool = False  # they are a guess, and are dropped if they only repeat the classes
    folders_come_first: bool = False  # its labels are a guess, for use only where the folders are no classes
    containers: set[str] = field(default_factory=set)  # the archives and given folders that start the names
    metadata: dict[str, Callable[[], bytes]] = field(default_factory=dict)  # by name, how to read each such file
    class_lists: dict[str, Callable[[], bytes]] = field(default_factory=dict)  # likewise, for those in archives
    other_tables: list[str] = field(default_factory=list)  # that lie among the images, and may hold their labels


def is_output_folder(names: Collection[str]) -> bool:
    """Whether Diptych wrote a folder that holds these of the OUTPUT_NAMES."""
    return any(signs.issubset(names) for signs in _OUTPUT_SIGNS)
