"""The table of commands. The command line, --help and the Python functions all follow it."""

from dataclasses import dataclass

from diptych.configs import sections
from diptych.configs.method_files import contents, declared_flags
from diptych.configs.settings import SECTIONS, flags_of
from diptych.configs.tasks import TASK_OF_COMMAND


@dataclass(frozen=True)
class Command:
    """Its module has `outputs(asked)`, the files that it may write, and `run(asked)`, which returns its result."""

    module: str
    summary: str
    needs: tuple[str, ...]
    flags: tuple[str, ...]  # those that it uses, which --help shows. Any other is refused
    shell_needs: tuple[str, ...] = ()  # in Python, the result is returned instead
    takes_several_weights: bool = False  # --init_weight is then a list, in `UserFlags.several_weights`


def _names(*chosen: type) -> tuple[str, ...]:
    return tuple(flag.name for section in chosen for flag in flags_of(section))


def _task_command(name: str) -> Command:
    declared = contents()[name]
    flags = (*_TRAINING, *declared.get("flags", ()), *declared.get("also_takes", ()))
    return Command("diptych.main", declared["summary"], needs=("exp_dir",), flags=flags)


_OF_TASKS = {name for command in TASK_OF_COMMAND for name in contents()[command].get("flags", ())}
_OF_METHODS = tuple(flag.name for flag in declared_flags() if flag.name not in _OF_TASKS)
_OF_SECTIONS = _names(*(kind for kind in SECTIONS.values() if kind is not sections.OutputSettings))
_OF_SOME = ("method", "max_images", "folds", "labels")  # only some of the commands that train take these
_TRAINING = (*(name for name in _OF_SECTIONS if name not in _OF_SOME), "overwrite")
_PROCESS = ("timeout", "timezone", "overwrite")
_IMAGES = (
    "data_path",
    "include",
    "exclude",
    "label_pattern",
    "label_column",
    "target",
    "group_column",
    "group_pattern",
    "encoding",
)
_MASKS = tuple(contents()["segment"]["flags"])
_SPLITS = ("eval_path", "labels_per_class", "val_fraction")
NETWORK_FLAGS = ("init_weight", "seed", *_names(sections.BackboneSettings, sections.InputSettings))
ANSWER_FLAGS = ("min_confidence", "tile")  # about a head's answers; a task says which of them it takes
_FROZEN = (*_IMAGES, *NETWORK_FLAGS, "bs", "precision", "dataloader_workers", *_PROCESS)

COMMANDS = {
    "auto": Command(
        "diptych.engine.commands.auto",
        "Find and train the best encoder for these images within a budget, and with labels a model, or resume.",
        needs=("exp_dir",),
        flags=(
            *("exp_dir", "exp_name", "seed", "init_weight", "budget_minutes", *_IMAGES, "eval_path", "stream"),
            *("labels", "min_speed", "channels", "pixel_range", "resize", "views", "precision", "dataloader_workers"),
            *_PROCESS,
        ),
    ),
    "pretrain": Command(
        "diptych.main",
        "Pretrain an encoder on unlabelled images, or resume. This is the default command.",
        needs=("exp_dir",),
        flags=(*_TRAINING, "method", "max_images", *_OF_METHODS),
    ),
    **{name: _task_command(name) for name in TASK_OF_COMMAND},
    "select": Command(
        "diptych.engine.commands.select",
        "Choose the images to label next, or list the labels that are likeliest to be wrong.",
        needs=("data_path", "init_weight"),
        flags=(*_FROZEN, "labels", "eval_path", "count", "doubtful", "out"),
        shell_needs=("out",),
    ),
    "label": Command(
        "diptych.engine.commands.label",
        "Serve a page on which to label images, while a model learns and chooses what comes next.",
        needs=("data_path", "init_weight", "out"),
        flags=(*(name for name in _FROZEN if name != "label_pattern"), "out", "port", "proxy_host"),
    ),
    "knn": Command(
        "diptych.engine.commands.knn",
        "Score frozen features by a vote of nearest neighbours.",
        needs=("data_path", "init_weight"),
        flags=(*_FROZEN, "exp_dir", *_SPLITS, "knn_k"),
    ),
    "linear": Command(
        "diptych.engine.commands.linear",
        "Fit a linear classifier on frozen features, score it, and with --out save it.",
        needs=("data_path", "init_weight"),
        flags=(*_FROZEN, "exp_dir", "labels", *_SPLITS, "folds", "out"),
    ),
    "anomaly": Command(
        "diptych.engine.commands.anomaly",
        "Learn an alarm for defects from good images alone, and score it.",
        needs=("data_path", "init_weight"),
        flags=(
            *(name for name in _FROZEN if name not in ("features", "resize", "crop_share")),
            *("exp_dir", "eval_path", "out", "false_alarms", "good_class", "tile", *_MASKS),
        ),
        shell_needs=("out",),
    ),
    "compare": Command(
        "diptych.engine.commands.compare",
        "Score several weights side by side, on the same few labels.",
        needs=("data_path", "init_weight"),
        flags=(*_FROZEN, *_SPLITS, "eval_images", "out"),
        takes_several_weights=True,
    ),
    "embed": Command(
        "diptych.engine.commands.embed",
        "Compute one vector for each image.",
        needs=("data_path", "init_weight"),
        flags=(*_FROZEN, "exp_dir", "out"),
        shell_needs=("out",),
    ),
    "predict": Command(
        "diptych.engine.commands.predict",
        "Give a model's answer for each image: its label, its mask or its boxes.",
        needs=("data_path", "init_weight"),
        flags=(*_FROZEN, "exp_dir", "out", "overlays", "probabilities", "distance", *ANSWER_FLAGS),
        shell_needs=("out",),
    ),
    "export": Command(
        "diptych.engine.commands.export",
        "Write an encoder or a model for another library, and check it there.",
        needs=("init_weight", "format", "out"),
        flags=(*NETWORK_FLAGS, *ANSWER_FLAGS, "format", "with_preprocessing", "out", *_PROCESS),
    ),
    "check": Command(
        "diptych.engine.commands.check",
        "Read every image, and say what is there and what would go wrong.",
        needs=("data_path", "out"),
        flags=(
            *_IMAGES,
            *_MASKS,
            *_names(sections.InputSettings, sections.ViewSettings),
            *("method", "model", "stem", "seed", "bs", "stream", "dataloader_workers", "out", "dump", *_PROCESS),
        ),
    ),
    "pack": Command(
        "diptych.engine.commands.pack",
        "Make a decoded, shrunk copy of the data that loads fast.",
        needs=("data_path", "out"),
        flags=(
            *_IMAGES,
            *_MASKS,
            "dataloader_workers",
            "out",
            "channels",
            "input_size",
            "pack_size",
            "tile",
            *_PROCESS,
        ),
    ),
    "report": Command(
        "diptych.engine.commands.report",
        "Draw a run's report.html again from its folder.",
        needs=("exp_dir",),
        flags=("exp_dir", *_PROCESS),
    ),
}
