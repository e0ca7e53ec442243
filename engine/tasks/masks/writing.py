"""`predict` with a segmenter: a folder of masks."""

import functools
import logging
import zlib
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.data.masks.legend import Legend
from diptych.data.outputs import copy_path, refuse_data_folder
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.engine.inference.building import load_frozen
from diptych.engine.results import PredictedMasks
from diptych.engine.store.outputs import Output, check_outputs
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.masks.predicting import MaskScores, Prediction, predict_masks
from diptych.engine.tasks.masks.saved import from_extras, with_decoder
from diptych.utils.files import atomic_write, write_error

log = logging.getLogger("diptych")

MARK = "Diptych mask"  # the key of a text in each file, whose value is the format's version and the pixels' checksum
FORMAT_VERSION = 1


def write_masks(asked: UserFlags, weights: Weights, source: Source) -> PredictedMasks:
    """Collective."""
    if "out" not in asked:
        raise UserError("A segmenter writes its masks into a folder. Name it with --out.")
    for name in ("probabilities", "distance"):
        if asked.get(name):
            raise UserError(f"--{name} is for classifiers, and {weights.origin} is a segmenter. Leave it out.")
    if asked.get("resize", "squash") != "squash":
        raise UserError("A segmenter sees all of an image. Leave out --resize.")
    out = Path(asked["out"])
    dist.on_master(lambda: refuse_data_folder(out, asked["data_path"]))
    targets = [copy_path(out, source.name(index)) for index in range(len(source))]
    check_outputs([Output(path, _is_own) for path in dist.on_master(lambda: _existing(out, targets))], asked)

    legend, window = from_extras(weights.extras)
    encoder, predictor = load_frozen(UserFlags({**asked, "features": "last"}), weights, source, each_image_alone=True)
    scores = MaskScores(legend, source)
    written: list[int] = []

    def save(finished: list[Prediction]) -> None:
        for prediction in finished:
            if not prediction.is_finite:
                name = printable(source.name(prediction.index))
                raise UserError(f"The model gives NaN or infinity for {name}. Check the weights, --mean and --std.")
            _write(legend, prediction, targets[prediction.index])
            scores.add(prediction)
            written.append(prediction.index)

    for finished in predict_masks(with_decoder(encoder, weights), predictor, source, window):
        dist.together(functools.partial(save, finished))
    indices = sorted(index for part in dist.gather_object(written) for index in part)
    if not indices:
        raise UserError(f"None of {len(source):,} images is readable. The check command gives the reasons.")
    predictor.samples = len(indices)
    if found := scores.finish():
        log.info("Scoring the images that have a mask, including any that the model was trained on.")
    for name, reason in list(scores.unusable.items())[:10]:
        log.warning(printable(f"Not scored: {name}: {reason}"))
    metrics = predictor.finish("predict", found)
    log.info(f"Wrote {len(indices):,} masks into {out}")
    return PredictedMasks(out, [source.name(i) for i in indices], [targets[i] for i in indices], metrics)


def _existing(out: Path, targets: list[Path]) -> list[Path]:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and a segmenter writes a folder of masks. Choose another --out.")
    return [path for path in targets if path.exists()] or targets[:1]  # one is enough to see if the place is writable


def _write(legend: Legend, prediction: Prediction, path: Path) -> None:
    image = legend.to_image(prediction.classes_hw)
    notes = PngInfo()
    notes.add_text(MARK, _signature(image))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(path, error) from None
    with atomic_write(path) as file:
        image.save(file, "PNG", pnginfo=notes)


def _is_own(path: Path) -> bool:
    """A mask that someone has corrected is that person's work."""
    with Image.open(path) as image:
        return image.info.get(MARK) == _signature(image)


def _signature(image: Image.Image) -> str:
    return f"{FORMAT_VERSION} {zlib.crc32(image.tobytes())}"
