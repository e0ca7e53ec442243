"""The settings that a run uses, in sections. Each field is also a flag.

A `fitted` field has no default: where the user leaves it out, it comes from the method's YAML, from the starting
weights or from the data (`engine/resolve/`). So in a section, None always means "off". The flags that belong to one
method are declared in that method's YAML file, in `defaults/`.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from diptych.configs.tasks import TASK_OF_TARGET

Size = tuple[int, int]  # height and width
Range = tuple[float, float]  # low and high
EXPORT_FORMATS = ("torchvision", "timm", "transformers", "detectron2", "onnx")


def flag(default: Any, text: str, **options: Any) -> Any:
    """`options` are those of `Flag`: `free`, `choices` and the limits."""
    return dataclasses.field(default=default, metadata={"help": text, **options})


def fitted(text: str, **options: Any) -> Any:
    return dataclasses.field(metadata={"help": text, **options})


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    title: ClassVar = "The run"
    exp_dir: str | None = flag(None, "the run folder; a checkpoint in it is resumed", free=True)
    exp_name: str = flag("", "a name for the logs and the report", free=True)
    method: str = flag("moco", "the pretraining method")
    seed: int = flag(0, "fixes the weights, the order, the views and the masks", least=0, below=2**63)
    init_weight: str | None = flag(None, "the weights: a run folder, a file, hf:NAME, timm:NAME or random")
    resume_from: str | None = flag(None, "a checkpoint outside the run folder to continue", free=True)

    @property
    def starts_untrained(self) -> bool:
        return self.init_weight in (None, "random")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    title: ClassVar = "Data"
    data_path: tuple[str, ...] = flag((), "folders, lists, archives, Parquet files or packed copies", free=True)
    labels: tuple[str, ...] = flag((), "labelled images to learn from; the rest is used without labels", free=True)
    eval_path: str | None = flag(None, "labelled images to score on", free=True)
    include: tuple[str, ...] = flag((), "use only the paths that match one of these patterns")
    exclude: tuple[str, ...] = flag((), "leave out the paths that match one of these patterns")
    label_pattern: str | None = flag(None, "a regular expression on the path, whose group is the label")
    label_column: tuple[str, ...] = flag((), "the column of labels, or several: by name, or by number from 1")
    target: str | None = flag(None, "what the labels are, if the data leaves it open", choices=tuple(TASK_OF_TARGET))
    group_column: str | None = flag(None, "the column of patients, parts or scenes; none turns found groups off")
    group_pattern: str | None = flag(None, "a regular expression on the path, whose group is the patient or part")
    encoding: str | None = flag(None, "of lists that are not UTF-8, such as gbk, shift_jis or cp1251", free=True)
    stream: bool = flag(False, "read shards in order, for slow storage")
    max_images: int | None = flag(None, "pretrain on only this many of the images, drawn at random", least=2)
    labels_per_class: int | None = flag(None, "use only this many labelled images of each class", least=1)
    val_fraction: float = flag(0.2, "the share held out when there is no val/", above=0, below=1)
    folds: int | None = flag(None, "without val/, cross-validate in this many folds; 0 holds images out", least=0)


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    title: ClassVar = "The model's input"
    input_size: Size = fitted("in pixels: 224, or height x width as 192x256", least=4)
    channels: int = fitted("the input's channels; grey images become 3", least=1)
    mean: tuple[float, ...] = fitted("each channel's mean, with pixels scaled to 0-1")
    std: tuple[float, ...] = fitted("each channel's standard deviation", above=0)
    pixel_range: tuple[float, ...] | None = flag(
        None, "the values of deep images that map to 0 and 1: low and high, once or for each channel", pairs=True
    )
    resize: str = flag("crop", "how an image of another shape becomes the input", choices=("crop", "squash", "pad"))
    crop_share: float = flag(1.0, "with --resize crop, the share of the shorter side that is kept", above=0, most=1)


@dataclass(frozen=True, kw_only=True)
class ViewSettings:
    title: ClassVar = "Views"
    views: str = fitted("the preset", choices=("photos", "overhead", "microscopy", "grey", "crop"))
    large_views: int = fitted("views of each image at the input size", least=0)
    small_views: int = fitted("further, smaller views (multi-crop)", least=0)
    small_size: int | None = flag(None, "their height in pixels", least=4)
    crop: Range = fitted("the least and most of the area that a view covers", above=0, most=1)
    small_crop: Range | None = flag(None, "the same for the small views", above=0, most=1)
    flip_p: float = fitted("chance of a left-right flip", least=0, most=1)
    rotate_p: float = fitted("chance of a random quarter turn (half turn if not square)", least=0, most=1)
    jitter_p: float = fitted("chance of colour jitter, by the next four strengths", least=0, most=1)
    brightness: float = fitted("jitter of brightness", least=0, most=1)
    contrast: float = fitted("jitter of contrast", least=0, most=1)
    saturation: float = fitted("jitter of saturation", least=0, most=1)
    hue: float = fitted("jitter of hue", least=0, most=0.5)
    grey_p: float = fitted("chance of turning grey", least=0, most=1)
    blur_p: float = fitted("chance of a Gaussian blur", least=0, most=1)
    solarize_p: float = fitted("chance of solarizing", least=0, most=1)
    auto_augment: str = flag("none", "none, trivial, or a timm RandAugment string such as rand-m9-mstd0.5")
    views_on: str = fitted("where colour, blur and flips are applied", choices=("loader", "device"))


@dataclass(frozen=True, kw_only=True)
class BackboneSettings:
    title: ClassVar = "Backbone"
    model: str = fitted("[ws_]resnetNN[_gn], [ws_]quickWIDTH, [ws_]miniWIDTH, or a timm or torchvision name")
    stem: str = fitted("small is 3x3, stride 1, no max-pool", choices=("standard", "small"))
    features: str = fitted("the last layer's vector, or those of several depths joined", choices=("last", "layers"))


@dataclass(frozen=True, kw_only=True)
class LayerSettings:
    title: ClassVar = "Layers in training"
    train_blocks: int | None = flag(None, "only the backbone's last N blocks learn; 0 freezes none", least=0)
    lora_rank: int | None = flag(None, "the other blocks get low-rank updates, and their norms learn", least=1)
    resnet_start: str = flag("timm", "how a new ResNet-18 begins", choices=("timm", "pooling", "shallow"))
    dp: float = fitted("drop path rate; 0 means the method's default for the model", least=0, below=1)
    bn_group_size: int | None = flag(None, "images that share BatchNorm statistics", least=2)
    sbn: bool = flag(False, "one BatchNorm group across all ranks")
    freeze_bn: bool = flag(False, "the backbone's BatchNorm keeps the statistics that came with --init_weight")


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    title: ClassVar = "Schedule"
    bs: int = fitted("the batch, over all ranks", least=2)
    ep: float = fitted("the schedule's length in epochs", above=0)
    max_steps: int = fitted("the schedule's length in steps, instead of --ep", least=1)
    budget_minutes: float | None = flag(None, "fit the work to this time, instead of --ep", above=0)
    wp_ep: float = fitted("epochs of warm-up", least=0)
    base_lr: float = fitted("the peak learning rate is base_lr x bs / 256", least=0)
    wd: float = fitted("weight decay at the start", least=0)
    wde: float = flag(0.0, "weight decay at the end; 0 means the same as --wd", least=0)
    backbone_lr_scale: float = flag(1.0, "the backbone's share of the learning rate", least=0)
    head_warmup: float = flag(0.0, "the share of the run in which only the heads learn", least=0, most=1)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    title: ClassVar = "Optimizer"
    opt: str = fitted("the optimizer", choices=("sgd", "adamw", "lars", "lamb", "muon", "muon_light"))
    clip: float = flag(0.0, "the largest gradient norm; 0 or less means no clipping")
    ada: float = flag(0.0, "beta2 of AdamW and LAMB; 0 means the method's default", least=0, below=1)
    layer_decay: float = flag(1.0, "each layer learns at this share of the next one's rate", above=0, most=1)


@dataclass(frozen=True, kw_only=True)
class ComputeSettings:
    title: ClassVar = "How it is computed"
    precision: str = flag(
        "auto", "auto trains in the fastest, and predicts in fp32", choices=("auto", "fp32", "bf16", "fp16", "fp64")
    )
    accum_steps: int = flag(1, "compute each batch in this many parts, to save memory", least=1, free=True)
    grad_checkpoint: bool = flag(False, "recompute activations, to save memory", free=True)
    dataloader_workers: int | None = flag(None, "loader processes for each rank", least=0, free=True)
    compile: bool = flag(False, "torch.compile the networks", free=True)
    deterministic: bool = flag(False, "deterministic GPU kernels, at some cost in speed", free=True)
    timeout: float = flag(600.0, "seconds to wait for a dead or stuck rank", above=0, free=True)


@dataclass(frozen=True, kw_only=True)
class ScoringSettings:
    title: ClassVar = "Scoring"
    eval_every: int = fitted("steps between scores; 0 means first and last only", least=0, free=True)
    eval_images: int = fitted("the most images that a score during pretraining uses", least=2)
    knn_k: int | None = flag(None, "neighbours that vote; min(200, bank / 10) if unset", least=1)


@dataclass(frozen=True, kw_only=True)
class SavingSettings:
    title: ClassVar = "Saving"
    save_every: int | None = flag(None, "steps between checkpoints, beside --save_minutes", least=0, free=True)
    save_minutes: float = flag(5.0, "minutes between checkpoints", above=0, free=True)
    snapshot_every: int | None = flag(None, "keep a numbered checkpoint at these steps", least=0, free=True)
    stop_after_steps: int | None = flag(None, "save and exit at this step of the schedule", least=0, free=True)


@dataclass(frozen=True, kw_only=True)
class LoggingSettings:
    title: ClassVar = "Logging"
    log_every: int = fitted("steps between training rows", least=1, free=True)
    profile: bool = flag(False, "write trace.json for a few steps", free=True)
    tb_lg_dir: str | None = flag(None, "TensorBoard's folder, if not in the run folder", free=True)
    tracker: str = flag("none", "settings and metrics go there too", choices=("none", "wandb", "mlflow"), free=True)
    timezone: str | None = flag(None, "of the console's times, such as Europe/Paris", free=True)


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    title: ClassVar = "Output"
    out: str | None = flag(None, "the file or folder to write", free=True)
    overwrite: bool = flag(False, "let an output replace a file of yours, or an earlier classifier", free=True)
    format: str | None = flag(None, "the library", choices=EXPORT_FORMATS, free=True)
    with_preprocessing: bool = flag(False, "the ONNX graph takes an image of any size, as it was read", free=True)
    probabilities: bool = flag(False, "also write the probability of every class", free=True)
    distance: bool = flag(False, "also write how unlike the training images each image is", free=True)
    min_confidence: float | None = flag(None, "the least for a box; fitted if unset", least=0, most=1, free=True)
    count: int | None = flag(None, "the number of images to choose", least=1, free=True)
    overlays: bool = flag(False, "also write each image with its mask or heat map laid over it", free=True)
    false_alarms: float = flag(0.01, "the share of good images that may raise an alarm", above=0, below=1)
    good_class: tuple[str, ...] = flag((), "the classes without defects, if none has a name like good or ok")
    doubtful: bool = flag(False, "list the labels that are likeliest to be wrong, instead of new images", free=True)
    port: int | None = flag(None, "the port of the labelling page; a free one if unset", least=1, most=65535, free=True)
    proxy_host: str | None = flag(None, "the host name of a proxy that leads to the labelling page", free=True)
    min_speed: float | None = flag(None, "the images a second that the model must read on this machine", above=0)
    dump: bool = flag(False, "save each image as decoded", free=True)
    pack_size: int | None = flag(None, "shrink images to this short side", least=4, free=True)
    tile: int | None = flag(None, "cut images into tiles of this side", least=4, free=True)
