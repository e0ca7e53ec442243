"""What a run's folder says about the bare encoder.pth in it."""

import logging
from pathlib import Path
from typing import Any

from diptych.configs.errors import UserError
from diptych.engine.store.run.config_file import read_config
from diptych.engine.store.weights.base import known_settings, skeleton_for
from diptych.models.backbones.names import plain_name
from diptych.models.weights.folding import State
from diptych.models.weights.matching import match_backbone

log = logging.getLogger("diptych")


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
