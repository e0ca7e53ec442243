"""The file of `linear --out`. It has the format of best.pth, or of joined.pth if the encoder is a joined one."""

from pathlib import Path
from typing import Any

from torch import nn

from diptych.configs.sections import InputSettings
from diptych.configs.settings import Values, to_plain
from diptych.engine.inference.building import build_backbone, resolve_frozen
from diptych.engine.store.run.checkpoint import SavedModel, as_saved_model, save_checkpoint
from diptych.engine.store.weights import Weights
from diptych.engine.store.weights.files import read_file
from diptych.engine.store.weights.joined_file import is_joined, read_joined, write_joined
from diptych.models.backbones.features import with_features
from diptych.models.weights.folding import State
from diptych.utils.console import quiet

METHOD = "linear"  # in the place of a training run's method


def save_classifier(
    path: Path,
    flags: Values,
    weights: Weights,
    network: nn.Module,
    inputs: InputSettings,
    classes: list[str],
    head: State,
    extras: dict[str, Any],
) -> None:
    """`network` and `inputs` are what `flags` and `weights` gave."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if weights.joined:
        write_joined(path, weights.joined, weights, {"classes": classes, "head": head, "extras": extras})
        return
    with quiet():  # built anew, since inference has rewritten the weights of `network`
        backbone, _ = resolve_frozen({**flags, **vars(inputs)}, weights, source=None)
        encoder = build_backbone(backbone, inputs, weights, flags.get("seed", 0))
    statistics = dict(network.named_buffers())  # random weights got theirs from the images
    with_features(encoder, backbone.features).load_state_dict(statistics, strict=False)
    module = encoder.state_dict(prefix="encoder.") | {f"head.{key}": value for key, value in head.items()}
    args = to_plain({"method": METHOD, **vars(backbone), **vars(inputs)})
    save_checkpoint(SavedModel(args=args, module=module, classes=classes, extras=extras).to_dict(), path)


def is_saved_classifier(path: Path) -> bool:
    content = read_file(path)
    if is_joined(content):
        return read_joined(path, content).head is not None
    saved = as_saved_model(content, path)
    return saved is not None and saved.args.get("method") == METHOD
