"""The settings of a new run. What the user left unset follows from the data, and is printed with its reason."""

import math

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import ViewSettings
from diptych.configs.settings import Settings, UserFlags, Values, with_absolute_paths
from diptych.configs.tasks import TASK_OF_TARGET, TASKS, task_folder
from diptych.configs.yaml_files import overlay, read_recipe, read_settings
from diptych.data.skipped import SkipList
from diptych.data.sources.source import Source
from diptych.data.views.maker import ViewMaker
from diptych.engine.resolve import continuing, resnet18
from diptych.engine.resolve.checks import check_settings
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import log_notes, measure_images, resolve_backbone, resolve_inputs
from diptych.engine.resolve.views import choose_views_by_appearance, resolve_views
from diptych.engine.store.weights import Weights, apply_settings
from diptych.engine.training import budget
from diptych.engine.training.task import RunStart, Task
from diptych.models.methods import METHODS
from diptych.models.methods.base import Method, RunSize
from diptych.utils import hardware

LARGEST_GROUP = 32
CPU_BATCH_PIXELS = 2**22  # a rank's; about 80 images at 224 px
# For each optimizer: the peak rate at a batch of 64, the power of the batch by which it grows, and the weight decay.
RATES = {
    "sgd": (0.015, 1.0, 5e-4),
    "lars": (0.075, 1.0, 1e-4),
    "adamw": (0.002, 0.5, 0.05),
    "lamb": (0.02, 0.0, 0.05),  # a step moves each layer by the rate times its norm, so a short run needs a high one
    "muon": (0.025, 0.5, 0.05),
    "muon_light": (0.02, 0.0, 0.05),
}
SCORING_SHARE = 0.05  # of the run's arithmetic
FEWEST_SCORED = 500  # images
TRIAL_STEPS = 1000  # the length of the throwaway run on which a budget's steps are timed


def with_method_defaults(asked: UserFlags) -> Values:
    """The flags that are set, by the user or else by the YAML of the method, or of the task that --target chooses."""
    method, task = asked.or_default("method"), TASK_OF_TARGET.get(asked.or_default("target"))
    defaults = (
        read_settings(task_folder(task) / "defaults.yaml") if task and TASKS[task] == method else read_recipe(method)
    )
    return with_absolute_paths(overlay(defaults, asked))


def resolve_settings(flags: Values, task: Task, weights: Weights, source: Source, started: float) -> Settings:
    """What `flags` leave unset comes from the weights, or else from the rules here. Collective."""
    draft = Draft(apply_settings(flags, weights))
    method = task.model_class
    stats = measure_images(draft, source)
    log_notes(stats)
    SkipList(len(source)).check_sample(stats.unreadable, stats.sampled)
    if not draft["data_path"]:
        draft.choose("model", method.demo_model, "a small model for the demo")
    draft.choose("model", method.default_model(min(stats.height, stats.width)), "for this method and these images")
    resolve_backbone(draft)
    continues = weights.backbone is not None and draft["method"] in METHODS  # learning from labels has its own rules
    if continues:
        continuing.choose_what_learns(draft, method, weights)
    uses_recipe = resnet18.apply_recipe(draft, method, weights)
    for name, value in () if continues else method.optimizer_defaults.items():
        draft.choose(name, value)
    if uses_recipe or continues:
        choose_views_by_appearance(draft, stats, source)
    if "crop_share" not in flags:  # a download's suits its own training views, and not these
        draft.replace("crop_share", 1.0)
    task.begin(draft, source, RunStart(flags, weights, stats))
    image_count = len(task.with_targets(source))
    least_scores = continuing.LEAST_SCORES if continues else task.least_scores
    has_budget = "budget_minutes" in draft and "max_steps" not in draft

    def complete(draft: Draft, timed: bool = False) -> Draft:
        """All that is still unset. A budget's steps are timed on a throwaway copy of the run."""
        resolve_inputs(draft, stats, method.size_rule(draft.backbone))
        if continues:
            continuing.choose_views_and_batch(draft, method, image_count)
        for name, value in method.view_defaults.items():
            draft.choose(name, value)
        resolve_views(draft, stats, method.size_rule(draft.backbone).multiple_of)
        _resolve_layers_and_precision(draft, method)
        _resolve_batch(draft, method, image_count)
        if continues:
            continuing.choose_head_rate(draft)
        _resolve_optimizer(draft)
        if timed:
            trial = complete(Draft({"eval_images": FEWEST_SCORED, **draft.values, "max_steps": TRIAL_STEPS})).settings()
            draft.choose("max_steps", *budget.steps_within_budget(draft, trial, task, least_scores, started))
        _resolve_schedule(draft, task, image_count, uses_recipe)
        if continues:
            continuing.choose_backbone_rate(draft)
        _resolve_intervals(draft, least_scores)
        check_settings(draft.settings(), method, image_count)
        return draft

    if uses_recipe and not continues and has_budget and dist.get_device().type != "cuda":
        # A CPU's minutes allow few steps, so time the cheapest run, and make it only as much larger as they afford.
        cheapest = Draft(draft.values, draft.reasons)
        resnet18.scale_to_budget(cheapest, flags, stats, image_count, cheapest_steps=0)
        complete(cheapest, timed=True)
        if not resnet18.affords_more(cheapest["max_steps"]):
            cheapest.log_reasons()
            return cheapest.settings()
        resnet18.scale_to_budget(draft, flags, stats, image_count, cheapest["max_steps"])
    complete(draft, timed=has_budget).log_reasons()
    return draft.settings()


def _resolve_layers_and_precision(draft: Draft, method: type[Method]) -> None:
    if draft["freeze_bn"] and draft["init_weight"] in (None, "random"):
        draft.replace("freeze_bn", False, "random weights bring no statistics to keep")
    for name, value in method.backbone_defaults(draft.backbone).items():
        draft.replace(name, draft[name] or value)
    if draft["precision"] == "auto":
        precision = dist.broadcast_object(hardware.pick_precision("auto", dist.get_device()))
        draft.replace("precision", precision, "the fastest that this hardware has natively")


def _resolve_batch(draft: Draft, method: type[Method], images: int) -> None:
    parts = dist.get_world_size() * draft["accum_steps"]
    batch = min(256, max(32, _power_of_two(images / 64)))
    reason = f"64 or more steps an epoch of {images:,} images, within 32 to 256"
    most_on_cpu = max(8, _power_of_two(CPU_BATCH_PIXELS / math.prod(draft["input_size"])))
    if dist.get_device().type != "cuda" and batch > most_on_cpu:
        batch = most_on_cpu
        reason = "what a CPU's memory holds with ease at this size"
    unit = parts * (draft["bn_group_size"] or 2)
    if images < unit and "bs" not in draft:
        raise UserError(f"{images} images are too few for a batch, which needs {unit} here. Add images.")
    draft.choose("bs", max(unit, min(batch, images) // unit * unit), reason)

    batch = draft["bs"]
    if batch > images:
        raise UserError(f"A batch of {batch} needs more than the {images:,} training images. Lower --bs.")
    if not draft["sbn"] and batch % parts == 0:
        # Shuffling hides the positives only among several groups, and more groups let the run resume on more ranks.
        largest = max(batch // 4, min(8, batch // 2)) if method.couples_batch else batch // 2
        sizes = [size for size in range(2, LARGEST_GROUP + 1) if batch // parts % size == 0]
        if sizes:
            size = max((size for size in sizes if size <= largest), default=sizes[0])
            draft.choose("bn_group_size", size, f"up to {LARGEST_GROUP}, dividing each rank's share of the batch")


def _resolve_optimizer(draft: Draft) -> None:
    family = draft.backbone.family
    if family in ("mini", "quick"):
        draft.choose("opt", "muon", "it learns most in a step, and costs little on a model this small")
    draft.choose("opt", "adamw", "it needs fewer steps than SGD")
    rate, power, decay = RATES[draft["opt"]]
    if draft["opt"] == "adamw" and family not in ("resnet", "mini", "quick"):
        rate /= 4  # as transformers and ConvNeXts are trained
    batch = draft["bs"]
    base_lr = rate * (batch / 64) ** power * 256 / batch
    draft.choose("base_lr", float(f"{base_lr * draft.rate_share:.3g}"), f"for {draft['opt']} at this batch")
    draft.choose("wd", decay, "likewise")


def _resolve_schedule(draft: Draft, task: Task, images: int, uses_recipe: bool) -> None:
    """The length, and all that depends on it."""
    epoch_steps = images // draft["bs"]
    if "max_steps" not in draft:
        if not draft["data_path"]:
            draft.choose("ep", 6, "a short demo")
        draft.choose("ep", 100, "the default; --ep, --max_steps or --budget_minutes set another length")
        draft.choose("max_steps", max(1, round(draft["ep"] * epoch_steps)))
    steps = draft["max_steps"]
    draft.choose("ep", float(f"{steps / epoch_steps:.4g}"))
    warmup_epochs = float(f"{min(10, 0.05 * steps / epoch_steps):.3g}")
    draft.choose("wp_ep", warmup_epochs, "a twentieth of the run, and at most 10 epochs")
    size = RunSize(images, steps, draft["bs"], draft.backbone, uses_recipe)
    for name, (value, reason) in task.model_class.resolve(size).items():
        draft.choose(name, value, reason)


def _resolve_intervals(draft: Draft, least_scores: int) -> None:
    steps = draft["max_steps"]
    size = draft["input_size"]
    crops = ViewMaker.from_settings(draft.section(ViewSettings), size).crops
    view_area = sum(math.prod(crop_size) for crop_size, _ in crops) / math.prod(size)
    affordable = SCORING_SHARE * steps * draft["bs"] * (1 + 2 * view_area)  # in forward passes of one image
    draft.choose(
        "eval_images", int(min(5000, max(FEWEST_SCORED, affordable / 3))), "so that scoring stays a small cost"
    )
    scores = min(20, max(least_scores, int(affordable / draft["eval_images"]) - 1))
    draft.choose("eval_every", math.ceil(steps / scores), "likewise")
    draft.choose("log_every", min(50, max(1, steps // 100)))


def _power_of_two(most: float) -> int:
    return 2 ** int(math.log2(max(1, most)))
