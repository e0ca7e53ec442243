"""`--init_weight W`: reads W, reconciles it with the flags, and puts it into an encoder or a method."""

import dataclasses
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
import yaml
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from diptych.configs.errors import UserError, suggest
from diptych.configs.schema import Config
from diptych.engine.run.checkpoint import FORMAT_VERSION
from diptych.engine.weights.files import RUN_FILES, read_file
from diptych.models.backbones.encoders import MINI, QUICK, RESNET
from diptych.models.weights import layouts
from diptych.models.weights.folding import State, fold, is_standardized, plain_name, unfold

log = logging.getLogger("diptych")

SETTINGS = ("model", "stem", "channels", "input_size", "mean", "std", "pixel_range")
TIMM_FOLDER_VERSION = 1


@dataclass(frozen=True)
class Weights:
    origin: str  # for messages
    settings: dict[str, Any] = field(default_factory=dict)  # the values of SETTINGS that W knows
    backbone: State | None = None  # None for `random`
    module: State | None = None  # the method's whole state, if W is ours or SparK's
    method: str | None = None
    classes: list[str] | None = None
    head: State | None = None  # a classifier's Linear
    standardized: bool = False  # the backbone was trained with weight standardization, and is not folded
    inferred: bool = False  # `model` comes from shapes, which other architectures may share


def read_weights(spec: str) -> Weights:
    if spec == "random":
        return Weights("random weights")
    if spec.startswith("timm:"):
        return _from_timm(spec.removeprefix("timm:"))
    weights = _from_path(Path(spec.removeprefix("ws:")).expanduser())
    if spec.startswith("ws:") and weights.inferred:
        model = f"ws_{weights.settings.get('model')}"
        if not any(family.fullmatch(model) for family in (RESNET, MINI, QUICK)):
            raise UserError(f"ws: is for ResNets, and {weights.origin} holds none. Leave it out.")
        weights = dataclasses.replace(weights, settings=weights.settings | {"model": model}, standardized=True)
    for key, value in (weights.backbone or {}).items():
        if value.is_floating_point() and not value.isfinite().all():
            raise UserError(f"{weights.origin} has NaN or infinite values in {key}. Use an earlier checkpoint.")
    return weights


def _from_path(path: Path) -> Weights:
    if (path / "config.json").is_file() and (path / "model.safetensors").is_file():
        return _from_timm_folder(path)
    if path.is_dir():
        found = next((path / name for name in RUN_FILES if (path / name).is_file()), None)
        if found is None:
            raise UserError(f"{path} holds no weights: it is neither a run folder with a checkpoint nor a timm folder.")
        path = found
    if not path.is_file():
        raise UserError(
            f"--init_weight {path} does not exist. Give a run folder, a file of weights, timm:NAME or random."
        )
    content = read_file(path)
    tensors = layouts.find_tensors(content)
    if not tensors:
        raise UserError(f"{path} is not a checkpoint: no tensors at its top or under {', '.join(layouts.CONTAINERS)}.")
    if "format_version" in content and isinstance(content.get("args"), dict):
        return _from_ours(path, content, tensors)
    return _from_foreign(path, content, tensors)


def _from_ours(path: Path, content: dict[str, Any], module: State) -> Weights:
    _check_version(path, content["format_version"], FORMAT_VERSION)
    settings = _known(content["args"])
    is_classifier = not content["is_pretrain"]
    return Weights(
        str(path),
        settings,
        backbone=layouts.under(layouts.SPARK_PREFIX, module) or layouts.under("encoder.", module),
        module=module,
        method=content["args"].get("method"),
        classes=list(content["classes"]) if is_classifier else None,
        head=layouts.under("head.", module) if is_classifier else None,
        standardized=settings["model"].startswith("ws_"),
    )


def _from_foreign(path: Path, content: dict[str, Any], tensors: State) -> Weights:
    backbone, layout = layouts.find_backbone(tensors)
    if settings := _settings_of_run(path, backbone):
        return Weights(str(path), settings, backbone)
    settings = layouts.infer_architecture(backbone)
    is_spark = layout == "SparK"
    if is_spark and isinstance(content.get("input_size"), int):
        settings |= _known({"input_size": content["input_size"]})
    origin = f"{path} ({layout} layout)"
    return Weights(
        origin, settings, backbone, tensors if is_spark else None, "spark" if is_spark else None, inferred=True
    )


def _settings_of_run(path: Path, backbone: State) -> dict[str, Any] | None:
    """A bare encoder.pth has no room for settings, but the run folder around it has them."""
    config_file = path.with_name("config.yaml")
    if path.name != "encoder.pth" or not config_file.is_file():
        return None
    try:
        settings = _known(yaml.safe_load(config_file.read_bytes()))
        settings["model"] = plain_name(settings["model"])
        layouts.match_backbone(backbone, _skeleton(settings))
    except (yaml.YAMLError, AttributeError, KeyError, UserError):
        log.warning(f"{config_file} does not describe {path.name} and is ignored.")
        return None
    return settings


def _from_timm(name: str) -> Weights:
    if not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'. {suggest(name, timm.list_pretrained())}")
    tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
    if not tagged:
        raise UserError(f"timm has no pretrained weights for '{name}'. For random ones: --model {name}.")
    if "." in name and name not in tagged:
        raise UserError(f"timm has no weights '{name}'. {suggest(name, tagged)}")
    try:
        with torch.random.fork_rng(devices=[]):
            model: Any = timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client has many kinds, and changes them between versions
        raise UserError(
            f"Could not fetch timm:{name} ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]}). "
            "Without a network, download its folder from the Hugging Face Hub elsewhere and give that folder's path."
        ) from error
    card = model.pretrained_cfg
    return Weights(f"timm:{name}", _timm_settings(card["architecture"], card), dict(model.state_dict()))


def _from_timm_folder(folder: Path) -> Weights:
    tensors = layouts.find_tensors(read_file(folder / "model.safetensors"))
    try:
        config = json.loads((folder / "config.json").read_bytes())
        card, ours = config.get("pretrained_cfg", config), config.get("diptych", {})
        _check_version(folder, ours.get("format_version", 0), TIMM_FOLDER_VERSION)
        settings = _timm_settings(config["architecture"], card) | _known(ours)
        classes = config.get("label_names") if ours else None
        head = layouts.under(f"{card['classifier']}.", tensors) if classes else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder / 'config.json'} is not a timm model's ({error!r}). Give the weights file itself, and --model."
        ) from error
    return Weights(f"{folder} (timm folder)", settings, tensors, classes=classes, head=head)


def _timm_settings(architecture: str, card: dict[str, Any]) -> dict[str, Any]:
    channels, *size = card["input_size"]
    values = {"model": architecture, "stem": "standard", "channels": channels, "input_size": size}
    return _known(values | {"mean": card["mean"], "std": card["std"]})


def _known(values: dict[str, Any]) -> dict[str, Any]:
    """The SETTINGS among `values`, checked and typed as Config holds them."""
    given = {name: values[name] for name in SETTINGS if values.get(name) is not None}
    config = Config.from_dict(given)
    return {name: getattr(config, name) for name in given}


def _check_version(path: Path, version: Any, newest: int) -> None:
    if not isinstance(version, int) or version > newest:
        raise UserError(f"{path} has format version {version}; this Diptych reads up to {newest}. Upgrade Diptych.")


def _skeleton(settings: dict[str, Any]) -> nn.Module:
    options = {name: settings[name] for name in ("channels", "stem", "input_size") if settings.get(name)}
    return layouts.skeleton(settings["model"], **options)


def apply_settings(config: Config, weights: Weights) -> Config:
    """Fills the unset flags from W, and refuses now, before anything is written, a model that W cannot fill."""
    if weights.backbone is None:
        return config
    known = dict(weights.settings)
    if weights.inferred and known.setdefault("channels", 3) == 3:
        known |= {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    if config.channels not in (None, known.get("channels")):  # statistics of other channels say nothing about these
        known = {name: value for name, value in known.items() if name not in ("mean", "std")}
    filled = {name: value for name, value in known.items() if getattr(config, name) is None}
    config = dataclasses.replace(config, **filled)

    if config.model is None:
        raise UserError(f"The shapes in {weights.origin} do not tell its architecture. Name it with --model.")
    if config.stem is None and MINI.fullmatch(config.model):
        raise UserError(f"The shapes in {weights.origin} do not tell its stem. Give --stem small or --stem standard.")
    if not weights.inferred and _architecture(config.model) != _architecture(known["model"]):
        raise UserError(
            f"--model {config.model} contradicts {weights.origin}, which holds {known['model']}. "
            f"Use --model {known['model']}."
        )
    if config.stem != known.get("stem", config.stem):
        raise UserError(
            f"--stem {config.stem} contradicts {weights.origin}, whose stem is {known['stem']}. "
            f"Use --stem {known['stem']}."
        )
    _fit(_skeleton({name: getattr(config, name) for name in SETTINGS}), weights, config.model)
    if weights.inferred and "mean" in filled:
        log.info(f"{weights.origin} states no normalisation, so ImageNet's is assumed; --mean and --std set another.")
    return config


def _architecture(model: str) -> str:
    return plain_name(model).rpartition(":")[2].partition(".")[0]


def _fit(encoder: nn.Module, weights: Weights, model: str = "the backbone") -> layouts.Match:
    """W's backbone as this encoder needs it. The two kinds of network share key names, so the kind is converted."""
    assert weights.backbone is not None
    held = weights.settings.get("model")
    try:
        match = layouts.match_backbone(weights.backbone, encoder)
    except layouts.Misfit as error:
        keys = ", ".join(list(weights.backbone)[:2])
        way_out = f"Its keys begin {keys}. Check --model (torchvision:NAME picks torchvision's over timm's)."
        way_out = f"It holds {held}: use --model {held}." if held else way_out
        raise UserError(f"{weights.origin} does not cover {model}: {error}. {way_out}") from error
    if weights.standardized == is_standardized(encoder):
        return match
    if weights.standardized:
        return layouts.Match(fold(match.state), [*match.notes, "weight standardization folded in"])
    if match.adapted:  # its features have changed anyway, so it may lose its mean too
        match.state[match.adapted] -= match.state[match.adapted].mean(dim=(1, 2, 3), keepdim=True)
    if (state := unfold(match.state)) is None:
        raise UserError(
            f"{weights.origin} holds plain weights, and standardizing them would ruin them. "
            f"Use --model {held or plain_name(model)}."
            + (" If they were trained with weight standardization, put ws: before the path." * weights.inferred)
        )
    return layouts.Match(state, [*match.notes, "converted for weight standardization"])


def load_backbone(encoder: nn.Module, weights: Weights) -> None:
    if weights.backbone is None:
        log.info("The backbone has random weights.")
        return
    match = _fit(encoder, weights)
    encoder.load_state_dict(match.state)
    log.info("; ".join([f"Loaded all {len(match.state)} backbone tensors from {weights.origin}", *match.notes]) + ".")


def initialize_weight(method: nn.Module, weights: Weights) -> None:
    """Weights only, for a new schedule: the backbone, and each other trained part that W has in the same shapes.

    Queues and moving averages belong to the old run and are left out.
    """
    encoder: Any = method.encoder
    load_backbone(encoder, weights)
    if weights.module is None:
        return
    in_backbone = {id(parameter) for parameter in encoder.parameters()}
    trained = (name for name, p in method.named_parameters() if p.requires_grad and id(p) not in in_backbone)
    own, loaded, fresh = method.state_dict(), [], []
    for part in dict.fromkeys(name.partition(".")[0] for name in trained):
        theirs = _part(weights.module, part)
        same_meaning = getattr(method, "classes", weights.classes) == weights.classes
        if same_meaning and _shapes(theirs) == _shapes(_part(own, part)):
            method.load_state_dict(theirs, strict=False)
            loaded.append(part)
        else:
            fresh.append(part)
    log.info(f"Also loaded: {', '.join(loaded) or 'nothing'}. Starting fresh: {', '.join(fresh) or 'nothing'}.")


def _part(state: State, name: str) -> State:
    return {key: value for key, value in state.items() if key.partition(".")[0] == name}


def _shapes(state: State) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in state.items()}
