"""Every setting, typed, frozen and validated. A field's name is its flag and its YAML key."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, TypeVar

from diptych.configs.values import convert

T = TypeVar("T")
Size = tuple[int, int]
Range = tuple[float, float]


def flag(default: Any, text: str, *, free: bool = False, **limits: Any) -> Any:
    """`free` settings may change when a run resumes. Limits: `choices`, `least`, `above`, `most`, `below`."""
    return dataclasses.field(default=default, metadata={"help": text, "free": free, **limits})


def share(default: float | None, text: str) -> Any:
    return flag(default, text, least=0, most=1)


@dataclass(frozen=True)
class Config:
    """A setting that is None is taken from the method's YAML or the weights, or is fitted to the data."""

    # The run
    exp_dir: str | None = flag(None, "the run folder; a checkpoint in it is resumed", free=True)
    exp_name: str = flag("", "a name for the logs and the report", free=True)
    method: str = flag("moco", "moco, mocov3, byol, simclr, vicreg or spark")
    seed: int = flag(0, "fixes the weights, the order, the views and the masks", least=0, below=2**63)
    init_weight: str | None = flag(None, "starting weights: a run folder, a file, timm:NAME or random")
    resume_from: str | None = flag(None, "a checkpoint outside the run folder to continue", free=True)

    # Data
    data_path: tuple[str, ...] = flag((), "folders, lists, CSV files, tar shards or packed copies", free=True)
    eval_path: str | None = flag(None, "labelled images for the scores during training", free=True)
    label_column: str | None = flag(None, "the CSV column of labels: a name, or a number from 1")
    group_column: str | None = flag(None, "a CSV column (patient, slide) whose groups a split keeps together")
    stream: bool = flag(False, "read tar shards in order, for slow storage")
    labels_per_class: int | None = flag(None, "use only this many labelled images of each class", least=1)
    val_fraction: float = flag(0.2, "the share held out when there is no val/", above=0, below=1)
    input_size: Size | None = flag(None, "the model's input in pixels: 224, or height x width as 192x256", least=4)
    channels: int | None = flag(None, "the model's input channels; grey images become 3", least=1)
    mean: tuple[float, ...] | None = flag(None, "each channel's mean, with pixels scaled to 0-1")
    std: tuple[float, ...] | None = flag(None, "each channel's standard deviation", above=0)
    pixel_range: Range | None = flag(None, "the values of 16-bit, signed or float images that map to 0 and 1")

    # Views
    views: str | None = flag(None, "the preset", choices=("photos", "overhead", "microscopy", "grey", "crop"))
    large_views: int | None = flag(None, "views of each image at the input size", least=0)
    small_views: int | None = flag(None, "further, smaller views (multi-crop)", least=0)
    small_size: int | None = flag(None, "their height in pixels", least=4)
    crop: Range | None = flag(None, "the least and most of the area that a view covers", above=0, most=1)
    small_crop: Range | None = flag(None, "the same for the small views", above=0, most=1)
    flip_p: float | None = share(None, "chance of a left-right flip")
    rotate_p: float | None = share(None, "chance of a random quarter turn (half turn if not square)")
    jitter_p: float | None = share(None, "chance of colour jitter, by the next four strengths")
    brightness: float | None = share(None, "jitter of brightness")
    contrast: float | None = share(None, "jitter of contrast")
    saturation: float | None = share(None, "jitter of saturation")
    hue: float | None = flag(None, "jitter of hue", least=0, most=0.5)
    grey_p: float | None = share(None, "chance of turning grey")
    blur_p: float | None = share(None, "chance of a Gaussian blur")
    solarize_p: float | None = share(None, "chance of solarizing")

    # Model
    model: str | None = flag(None, "[ws_]resnetNN[_gn], [ws_]quickWIDTH, [ws_]miniWIDTH, or a timm or torchvision name")
    stem: str | None = flag(None, "small is 3x3, stride 1, no max-pool", choices=("standard", "small"))
    dp: float | None = flag(None, "drop path rate; with spark, 0 means the model's default", least=0, below=1)
    bn_group_size: int | None = flag(None, "images that share BatchNorm statistics", least=2)
    sbn: bool = flag(False, "one BatchNorm group across all ranks")
    freeze_bn: bool = flag(False, "the backbone's BatchNorm keeps the statistics that came with --init_weight")

    # Schedule and optimizer
    bs: int | None = flag(None, "the batch, over all ranks", least=2)
    ep: float | None = flag(None, "the schedule's length in epochs", above=0)
    max_steps: int | None = flag(None, "the schedule's length in steps, instead of --ep", least=1)
    budget_minutes: float | None = flag(None, "fit the schedule to this time, instead of --ep", above=0)
    wp_ep: float | None = flag(None, "epochs of warm-up", least=0)
    opt: str | None = flag(None, "the optimizer", choices=("sgd", "adamw", "lars", "lamb", "muon"))
    base_lr: float | None = flag(None, "the peak learning rate is base_lr x bs / 256", least=0)
    wd: float | None = flag(None, "weight decay at the start", least=0)
    wde: float = flag(0.0, "weight decay at the end; 0 means the same as --wd", least=0)
    clip: float = flag(0.0, "the largest gradient norm; 0 or less means no clipping")
    ada: float = flag(0.0, "beta2 of AdamW and LAMB; 0 means the model's default", least=0, below=1)
    layer_decay: float = flag(1.0, "each layer learns at this share of the next one's rate", above=0, most=1)
    backbone_lr_scale: float = flag(1.0, "the backbone's share of the learning rate", least=0)
    head_warmup: float = share(0.0, "the share of the run in which only the heads learn")

    # Joint-embedding methods
    temperature: float = flag(0.2, "of the contrastive loss", above=0)
    momentum: float | None = share(None, "of the key network's moving average")
    momentum_end: float | None = share(None, "where that momentum ends, along a cosine")
    queue_size: int | None = flag(None, "MoCo's negatives", least=1)
    symmetric: bool = flag(False, "MoCo: both views are queries and keys")
    eqco_alpha: float | None = flag(None, "MoCo: make the queue act like one of this length", above=0)
    proj_layers: int = flag(2, "the projector's layers", least=0)
    proj_hidden: int | None = flag(None, "its hidden width, and the predictor's", least=1)
    proj_dim: int = flag(128, "its output width", least=1)
    proj_norm: str = flag("bn", "its norm", choices=("none", "bn", "ln"))
    proj_ws: bool = flag(False, "standardize the weights of its hidden layers")

    # SparK
    mask: float = flag(0.6, "the share of patches hidden", above=0, below=1)
    decoder_width: int | None = flag(None, "the decoder's first width", least=32)

    # Finetuning
    mixup: float = flag(0.0, "mixup's alpha", least=0)
    cutmix: float = flag(0.0, "cutmix's alpha", least=0)
    smoothing: float = flag(0.0, "label smoothing", least=0, below=1)
    auto_augment: str = flag("none", "none, trivial, or a timm RandAugment string such as rand-m9-mstd0.5")
    erase_p: float = share(0.0, "chance of random erasing")
    ema: float = flag(0.0, "decay of the weight average; 0 means none", least=0, below=1)

    # How it is computed
    precision: str = flag("auto", "auto is the fastest here", choices=("auto", "fp32", "bf16", "fp16", "fp64"))
    accum_steps: int = flag(1, "compute each batch in this many parts, to save memory", least=1, free=True)
    grad_checkpoint: bool = flag(False, "recompute activations, to save memory", free=True)
    dataloader_workers: int | None = flag(None, "loader processes a rank", least=0, free=True)
    views_on: str | None = flag(None, "where colour, blur and flips are applied", choices=("loader", "device"))
    compile: bool = flag(False, "torch.compile the networks", free=True)
    deterministic: bool = flag(False, "deterministic GPU kernels, at some cost in speed", free=True)
    timeout: float = flag(600.0, "seconds to wait for a dead or stuck rank", above=0, free=True)

    # Logging, scoring and saving
    log_every: int | None = flag(None, "steps between training rows", least=1, free=True)
    eval_every: int | None = flag(None, "steps between scores; 0 means first and last only", least=0, free=True)
    eval_images: int | None = flag(None, "the most images that a score during pretraining uses", least=2)
    knn_k: int | None = flag(None, "neighbours that vote; min(200, bank / 10) if unset", least=1)
    save_every: int | None = flag(None, "steps between checkpoints, beside --save_minutes", least=0, free=True)
    save_minutes: float = flag(5.0, "minutes between checkpoints", above=0, free=True)
    snapshot_every: int | None = flag(None, "keep a numbered checkpoint at these steps", least=0, free=True)
    stop_after_steps: int | None = flag(None, "save and exit at this step of the schedule", least=0, free=True)
    profile: bool = flag(False, "write trace.json for a few steps", free=True)
    tb_lg_dir: str | None = flag(None, "TensorBoard's folder, if not in the run folder", free=True)
    timezone: str | None = flag(None, "of the console's times, such as Europe/Paris", free=True)

    # Other commands
    out: str | None = flag(None, "the file or folder to write", free=True)
    format: str | None = flag(None, "export's target", choices=("torchvision", "timm", "detectron2", "onnx"), free=True)
    dump: bool = flag(False, "check: save each image as decoded", free=True)
    pack_size: int | None = flag(None, "pack: shrink images to this short side", least=4, free=True)
    tile: int | None = flag(None, "pack: cut images into tiles of this side", least=4, free=True)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Config":
        return cls(**{name: convert(FIELDS, name, value) for name, value in values.items()})

    def to_dict(self) -> dict[str, Any]:
        """Plain lists and numbers, for YAML and for checkpoints that open with `weights_only=True`."""
        plain = {name: list(v) if isinstance(v, tuple) else v for name, v in dataclasses.asdict(self).items()}
        if self.input_size and self.input_size[0] == self.input_size[1]:
            plain["input_size"] = self.input_size[0]
        return plain

    def replace(self, **changes: Any) -> "Config":
        return Config.from_dict(self.to_dict() | changes)

    def with_absolute_paths(self) -> "Config":
        """A run may be resumed from another directory."""
        paths = [path if "://" in path or not path.strip() else os.path.abspath(path) for path in self.data_path]
        return self.replace(data_path=paths, eval_path=self.eval_path and os.path.abspath(self.eval_path))


FIELDS = {field.name: field for field in dataclasses.fields(Config)}


def need(value: T | None) -> T:
    """A setting that fitting has resolved by now."""
    assert value is not None
    return value
