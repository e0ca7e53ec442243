"""Reads the weights in a Diptych run's folder."""

import logging
from pathlib import Path
from typing import Any

import yaml

from diptych.configs.errors import UserError
from diptych.engine.run.checkpoint import FORMAT_VERSION
from diptych.engine.weights.base import Weights, check_version, known_settings, skeleton_for
from diptych.models.backbones.names import parse_name, plain_name
from diptych.models.weights import layouts
from diptych.models.weights.folding import State
from diptych.models.weights.matching import match_backbone

log = logging.getLogger("diptych")


def is_own_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and "format_version" in content and isinstance(content.get("args"), dict)


def read_own_checkpoint(path: Path, content: dict[str, Any]) -> Weights:
    check_version(path, content["format_version"], FORMAT_VERSION)
    settings = known_settings(content["args"])
    module = layouts.find_tensors(content)
    is_classifier = not content["is_pretrain"]
    return Weights(
        str(path),
        settings,
        backbone=layouts.under(layouts.SPARK_PREFIX, module) or layouts.under("encoder.", module),
        module=module,
        method=content["args"].get("method"),
        classes=list(content["classes"]) if is_classifier else None,
        head=layouts.under("head.", module) if is_classifier else None,
        standardized=parse_name(settings["model"]).standardized,
    )


def settings_of_run(path: Path, backbone: State) -> dict[str, Any] | None:
    """A bare encoder.pth has no room for settings, but the run folder around it has them."""
    config_file = path.with_name("config.yaml")
    if path.name != "encoder.pth" or not config_file.is_file():
        return None
    try:
        settings = known_settings(yaml.safe_load(config_file.read_bytes()))
        settings["model"] = plain_name(settings["model"])
        match_backbone(backbone, skeleton_for(settings))
    except (yaml.YAMLError, AttributeError, KeyError, UserError):
        log.warning(f"{config_file} does not describe {path.name} and is ignored.")
        return None
    return settings
