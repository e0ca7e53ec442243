"""Every command as a function. Importing this needs no torch; the first call imports it."""

from __future__ import annotations

import importlib
import os
import random
import signal
import textwrap
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from diptych.configs.arguments import ask, describe_flag, refuse_unused
from diptych.configs.commands import ANSWER_FLAGS, COMMANDS, NETWORK_FLAGS
from diptych.configs.errors import Interrupted, UserError
from diptych.configs.sections import ComputeSettings
from diptych.configs.settings import FLAGS, InMemory, UserFlags
from diptych.engine.results import (
    AlarmScores,
    BestEncoder,
    Comparison,
    DataCheck,
    Embeddings,
    Export,
    Labelling,
    PackedCopy,
    PredictedAlarms,
    PredictedBoxes,
    PredictedLabels,
    PredictedMasks,
    PredictedNumbers,
    Predictions,
    Run,
    Scores,
    Selection,
)
from diptych.engine.results import AnomalyAnswer as AnomalyAnswer
from diptych.engine.results import BoxAnswer as BoxAnswer
from diptych.engine.results import ClassAnswer as ClassAnswer
from diptych.engine.results import ComparedWeights as ComparedWeights
from diptych.engine.results import LabelsAnswer as LabelsAnswer
from diptych.engine.results import MaskAnswer as MaskAnswer
from diptych.engine.results import NumberAnswer as NumberAnswer

if TYPE_CHECKING:
    from diptych.engine.inference.encoder import Encoder
    from diptych.engine.inference.model import Model

PathLike: TypeAlias = str | os.PathLike[str]
Images: TypeAlias = PathLike | Sequence[PathLike] | Any  # the last is an array of images, or a list of them
Function = TypeVar("Function", bound=Callable[..., Any])


def _lists_its_flags(function: Function) -> Function:
    """Adds the command's flags to the docstring, so that help() shows what --help does."""
    lines = ["config: a YAML file of these flags, or the name of a recipe"]
    lines += [f"{name}: {describe_flag(FLAGS[name])}" for name in FLAGS if name in COMMANDS[function.__name__].flags]
    summary, _, details = (function.__doc__ or "").partition("\n")
    parts = [summary + "\n" + textwrap.dedent(details), "Keywords:\n" + textwrap.indent("\n".join(lines), "    ")]
    function.__doc__ = "\n\n".join(part.strip() for part in parts)
    return function


@_lists_its_flags
def auto(
    *, exp_dir: PathLike, data_path: Images | None = None, budget_minutes: float | None = None, **flags: Any
) -> BestEncoder:
    """Find and train the best encoder for these images within the budget. The same call again resumes the search.

    With `labels` the result is a model, which `min_speed` makes fast. Labelled images in `eval_path` only score.
    """
    return _call("auto", exp_dir=exp_dir, data_path=data_path, budget_minutes=budget_minutes, **flags)


@_lists_its_flags
def pretrain(*, exp_dir: PathLike, data_path: Images | None = None, **flags: Any) -> Run:
    """Pretrain an encoder on unlabelled images. The same call again resumes the run.

    Ctrl-C saves the run and raises KeyboardInterrupt.
    """
    return _call("pretrain", exp_dir=exp_dir, data_path=data_path, **flags)


@_lists_its_flags
def finetune(*, exp_dir: PathLike, data_path: Images | None = None, **flags: Any) -> Run:
    """Train a classifier on labelled images, starting from `init_weight`. The same call again resumes the run."""
    return _call("finetune", exp_dir=exp_dir, data_path=data_path, **flags)


@_lists_its_flags
def segment(*, exp_dir: PathLike, data_path: Images | None = None, **flags: Any) -> Run:
    """Train a class for each pixel on images with masks, from `init_weight`. The same call again resumes the run."""
    return _call("segment", exp_dir=exp_dir, data_path=data_path, **flags)


@_lists_its_flags
def detect(*, exp_dir: PathLike, data_path: Images | None = None, **flags: Any) -> Run:
    """Train a box around each object on images with boxes, from `init_weight`. The same call again resumes the run."""
    return _call("detect", exp_dir=exp_dir, data_path=data_path, **flags)


@_lists_its_flags
def select(
    *, data_path: Images, init_weight: PathLike, count: int | None = None, out: PathLike | None = None, **flags: Any
) -> Selection:
    """Choose the images to label next. With `out`, a list to fill in and a contact sheet are written.

    Images that are labelled already, in `labels`, `data_path` or `eval_path`, count as chosen. If `out` is among the
    `labels`, that list grows. With `doubtful`, the labels that are likeliest to be wrong are listed instead.
    """
    return _call("select", data_path=data_path, init_weight=init_weight, count=count, out=out, **flags)


@_lists_its_flags
def label(*, data_path: Images, init_weight: PathLike, out: PathLike, **flags: Any) -> Labelling:
    """Serve a page on which to label images into the list `out`, and print its address.

    It returns when the page's Finish button is pressed, or on Ctrl-C. The same call again goes on with that list.
    """
    return _call("label", data_path=data_path, init_weight=init_weight, out=out, **flags)


@_lists_its_flags
def knn(*, data_path: Images, init_weight: PathLike, **flags: Any) -> Scores:
    """Score frozen features: each held-out image is labelled by a vote of its nearest training images."""
    return _call("knn", data_path=data_path, init_weight=init_weight, **flags)


@_lists_its_flags
def linear(*, data_path: Images, init_weight: PathLike, out: PathLike | None = None, **flags: Any) -> Scores:
    """Fit a linear classifier on frozen features, and score it. With `out`, it is saved for `predict` and `export`."""
    return _call("linear", data_path=data_path, init_weight=init_weight, out=out, **flags)


@_lists_its_flags
def anomaly(*, data_path: Images, init_weight: PathLike, out: PathLike | None = None, **flags: Any) -> AlarmScores:
    """Learn an alarm for defects from good images alone. With `out`, it is saved for `predict` and `export`."""
    return _call("anomaly", data_path=data_path, init_weight=init_weight, out=out, **flags)


@_lists_its_flags
def compare(
    *, data_path: Images, init_weight: PathLike | Sequence[PathLike], out: PathLike | None = None, **flags: Any
) -> Comparison:
    """Score several weights, and raw pixels, on the same few labels. With `out`, a page is written too.

    A flag applies to all weights. To set one for one of them, add it after a comma: "runs/a,features=layers".
    """
    return _call("compare", data_path=data_path, init_weight=init_weight, out=out, **flags)


@_lists_its_flags
def embed(*, data_path: Images, init_weight: PathLike, out: PathLike | None = None, **flags: Any) -> Embeddings:
    """Compute one vector for each image. With `out`, they are also written to a NumPy archive."""
    return _call("embed", data_path=data_path, init_weight=init_weight, out=out, **flags)


@_lists_its_flags
def predict(
    *, data_path: Images, init_weight: PathLike, out: PathLike | None = None, **flags: Any
) -> Predictions | PredictedLabels | PredictedNumbers | PredictedMasks | PredictedBoxes | PredictedAlarms:
    """Label images with a classifier. With `out`, the labels are also written to a CSV file.

    A segmenter writes a mask for each image into the folder `out`. A detector writes its boxes, and their counts.
    """
    return _call("predict", data_path=data_path, init_weight=init_weight, out=out, **flags)


@_lists_its_flags
def export(*, init_weight: PathLike, format: str, out: PathLike, **flags: Any) -> Export:
    """Write an encoder or a model for another library. It is kept only if it gives the same outputs there."""
    return _call("export", init_weight=init_weight, format=format, out=out, **flags)


@_lists_its_flags
def check(*, data_path: Images, out: PathLike, **flags: Any) -> DataCheck:
    """Read every image, and write report.json and preview.png into the folder `out`."""
    return _call("check", data_path=data_path, out=out, **flags)


@_lists_its_flags
def pack(*, data_path: Images, out: PathLike, **flags: Any) -> PackedCopy:
    """Make a decoded, shrunk copy of the data that loads fast."""
    return _call("pack", data_path=data_path, out=out, **flags)


@_lists_its_flags
def report(*, exp_dir: PathLike, **flags: Any) -> Run | BestEncoder:
    """Draw a run's report.html again from its folder."""
    return _call("report", exp_dir=exp_dir, **flags)


def load_encoder(init_weight: PathLike, **flags: Any) -> Encoder:
    """The encoder in a run folder, or in any other weights: an nn.Module on the CPU, frozen and in evaluation mode.

    `encoder(encoder.preprocess(image)[None])` gives the features that `embed` gives. The keywords are those of
    `embed`, such as `features` and `input_size`. Where the weights state no input size it is 224, unless `data_path`
    gives images to measure it on.
    """
    if not init_weight:
        raise UserError("load_encoder needs weights: a run folder, a file, hf:NAME or timm:NAME.")
    asked = ask(None, _with_images({"init_weight": init_weight, **flags}))
    refuse_unused("load_encoder", COMMANDS["embed"].flags, asked.keys() & flags.keys())
    return _import("diptych.engine.commands.load").load_encoder(asked)


def load_model(init_weight: PathLike, device: Any = "cpu", **flags: Any) -> Model:
    """A trained model of any task. `model(image)` gives the answer that `predict` gives.

    The image is a path, a PIL image or an array in RGB order, and a list of them gives a list. The keywords are
    `precision` and those of `predict` about the input, such as `pixel_range`.
    """
    if not init_weight:
        raise UserError("load_model needs a model: a file such as that of linear --out, or the folder of a run.")
    asked = ask(None, {"init_weight": init_weight, **flags})
    refuse_unused("load_model", (*NETWORK_FLAGS, *ANSWER_FLAGS, "precision"), asked.keys() & flags.keys())
    return _import("diptych.engine.commands.load").load_model(asked, device)


def import_command(command: str) -> ModuleType:
    _import("diptych.dist")  # first, since it notes which process launched this one before the slow imports
    return _import(COMMANDS[command].module)


def execute(command: str, asked: UserFlags) -> Any:
    """What the functions above and the command line share."""
    import_command(command)
    from diptych.engine.commands import run_command
    from diptych.engine.commands.process import command_scope
    from diptych.utils.files import explaining_odd_paths

    paths = [asked[name] for name in ("out", "exp_dir") if name in asked]
    scope = command_scope(COMMANDS[command].flags, asked.section(ComputeSettings), asked.get("timezone"))
    with scope, explaining_odd_paths(paths):
        return run_command(command, asked)


def _call(command: str, **flags: Any) -> Any:
    try:
        return execute(command, ask(command, _with_images(flags)))
    except Interrupted as interruption:  # the run is saved, and the signal now does what it usually would
        if interruption.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + interruption.signal_number) from None


def _with_images(flags: dict[str, Any]) -> dict[str, Any]:
    """Tells paths in `data_path` from images."""
    given = flags.get("data_path")
    if given is None or isinstance(given, str | os.PathLike):
        return flags
    if getattr(getattr(given, "dtype", None), "kind", "O") not in "OU" or hasattr(given, "detach"):
        return flags | {"data_path": (InMemory(given),)}
    try:
        entries = list(given)
    except TypeError:
        raise UserError(f"data_path takes paths or an array of images, not a {type(given).__name__}.") from None
    if not entries:
        raise UserError("data_path is an empty list. Give paths or images.")
    are_paths = all(isinstance(entry, str | os.PathLike) for entry in entries)
    return flags | {"data_path": entries if are_paths else (InMemory(entries),)}


def _import(name: str) -> ModuleType:
    """Some libraries draw random numbers while they are imported."""
    state = random.getstate()
    try:
        return importlib.import_module(name)
    finally:
        random.setstate(state)
