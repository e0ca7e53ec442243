"""The `--model` string for a vision transformer whose tensors are known."""

from typing import Any

from diptych.models.backbones.description import describe
from diptych.models.backbones.options import with_options
from diptych.models.weights.folding import State

# For each kind: timm's name, and the sizes in which timm has it, by their width. The first size stands in for others.
KINDS = {
    "vit": ("vit_{}_patch16_224", {384: "small", 192: "tiny", 768: "base", 1024: "large"}),
    "dinov2": ("vit_{}_patch14_dinov2", {384: "small", 768: "base", 1024: "large"}),
    "dinov2 registers": ("vit_{}_patch14_reg4_dinov2", {384: "small", 768: "base", 1024: "large"}),
    "dinov2 gated": ("vit_{}_patch14_dinov2", {1536: "giant"}),
    "dinov2 registers gated": ("vit_{}_patch14_reg4_dinov2", {1536: "giant"}),
    "dinov3": ("vit_{}_patch16_dinov3_qkvb", {384: "small", 768: "base", 1024: "large"}),
    "dinov3 gated": ("vit_{}_patch16_dinov3_qkvb", {384: "small_plus", 1280: "huge_plus"}),
}
# Under timm's names, then DINOv2's and DINOv3's.
FIRST_MLP_KEYS = [f"blocks.0.mlp.{layer}.weight" for layer in ("fc1", "fc1_g", "w12", "w1")]
REGISTER_KEYS = ("reg_token", "register_tokens", "storage_tokens")


def name_vit(kind: str, state: State, heads: int, **options: Any) -> str:
    """timm's nearest model, with options for whatever differs from it. Shapes do not tell `heads` and `options`."""
    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    depth = len({key.split(".")[1] for key in state if key.startswith("blocks.")})
    template, sizes = KINDS[kind]
    base = describe(template.format(sizes.get(width) or next(iter(sizes.values()))))
    shape = {
        "embed_dim": (width, base.width),
        "depth": (depth, base.depth),
        "num_heads": (heads, base.heads),
        "patch_size": (patch, base.stride),
    }
    differing: dict[str, Any] = {key: ours for key, (ours, theirs) in shape.items() if ours != theirs}

    hidden = next(len(state[key]) for key in FIRST_MLP_KEYS if key in state)
    if hidden != 4 * width or "gated" in kind:
        differing["mlp_ratio"] = _ratio(hidden, width)
    if kind == "dinov3 gated" and hidden % 8:
        differing["swiglu_align_to"] = 1
    registers = next((state[key].shape[1] for key in REGISTER_KEYS if key in state), 0)
    if registers != 4 and kind.startswith("dinov3"):
        differing["num_reg_tokens"] = registers
    elif registers != 4 and "registers" in kind:
        differing["reg_tokens"] = registers
    return with_options(base.name, differing | options)


def _ratio(hidden: int, width: int) -> float:
    """A short number from which timm, which rounds the product down, gets `hidden` back."""
    exact = round(hidden / width, 4)
    return exact if int(width * exact) == hidden else round((hidden + 0.5) / width, 5)
