"""Reads the weights in a Diptych run's folder."""

import logging
from pathlib import Path
from typing import Any

from diptych.configs.errors import UserError
from diptych.engine.store.run.checkpoint import SavedModel
from diptych.engine.store.run.config_file import read_config
from diptych.engine.store.weights.base import Weights, known_settings, skeleton_for
from diptych.models.backbones.names import parse_name, plain_name
from diptych.models.layers.low_rank import merged
from diptych.models.weights import layouts
from diptych.models.weights.folding import State
from diptych.models.weights.matching import match_backbone

log = logging.getLogger("diptych")


def read_own_checkpoint(path: Path, saved: SavedModel) -> Weights:
    settings = known_settings(saved.args)
    backbone = layouts.under(layouts.SPARK_PREFIX, saved.module) or layouts.under("encoder.", saved.module)
    head = layouts.under("head.", saved.module) if saved.classes else None
    if head and "temperature" in saved.extras:
        head = {key: value / saved.extras["temperature"] for key, value in head.items()}
    return Weights(
        str(path),
        settings,
        backbone=merged(backbone),
        module=saved.module,
        method=saved.args.get("method"),
        classes=saved.classes,
        head=head,
        extras=saved.extras,
        standardized=parse_name(settings["model"]).standardized,
    )


def settings_of_run(path: Path, backbone: State) -> dict[str, Any] | None:
    """A bare encoder.pth has no room for settings, but the run folder around it has them."""
    config_file = path.with_name("config.yaml")
    if path.name != "encoder.pth" or not config_file.is_file():
        return None
    try:
        settings = known_settings(read_config(path.parent))
        settings["model"] = plain_name(settings["model"])
        match_backbone(backbone, skeleton_for(settings))
    except (KeyError, UserError):
        log.warning(f"{config_file} does not describe {path.name} and is ignored.")
        return None
    return settings
