"""`--features`: an image's vector from the last layer alone, or from several depths joined.

The last layer is specialised to the task that it was trained on. Earlier ones often tell new kinds of images apart
better, and they cost nothing, since the forward pass computes them anyway.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from diptych.configs.errors import UserError, suggest
from diptych.models.backbones.description import Description, Stage

FEATURES = ("last", "layers")
VIT_DEPTHS = (4, 6, 8, 10, 12)  # in twelfths of the network

Pool = Callable[[Tensor], list[Tensor]]  # from a module's output to the vectors that are taken from it


def with_features(encoder: nn.Module, features: str) -> nn.Module:
    """A module that maps images to `feature_width` numbers. It shares the encoder's weights."""
    if features not in FEATURES:
        raise UserError(f"--features cannot be '{features}'. {suggest(features, FEATURES)}")
    return encoder if features == "last" else JoinedLayers(encoder)


class JoinedLayers(nn.Module):
    """Joins the pooled output of every stage, or a ViT's class token and mean patch token at five depths.

    `layer_widths` has the width of each piece, in order from the shallowest.
    """

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.description: Description = encoder.description
        has_class_token = self.description.family == "vit" and _prefix_tokens(encoder)[0]
        self.layer_widths = map_widths(encoder) * (2 if has_class_token else 1)
        if not self.layer_widths:
            raise UserError(f"{self.description.name} has no stages to join. Use --features last.")
        self.feature_width = sum(self.layer_widths)
        self.training = encoder.training

    def forward(self, images_bchw: Tensor) -> Tensor:
        return self.forward_both(images_bchw)[1]

    def forward_both(self, images_bchw: Tensor) -> tuple[Tensor, Tensor]:
        """The features `last` and `layers`, from one forward pass."""
        if self.description.family == "quick":  # its ReLUs are no modules, so no hook sees their output
            pooled = [map_bchw.mean((2, 3)) for map_bchw in self.encoder.feature_maps(images_bchw)]
            return pooled[-1], torch.cat(pooled, dim=1)

        pieces: list[Tensor] = []
        unpooled: list[tuple[Pool, Tensor]] = []
        thread = _thread()

        def collect(pool: Pool, module: nn.Module, inputs: Any, output: Tensor) -> None:
            if _thread() != thread:
                return
            if output.requires_grad and self.description.family == "vit":
                unpooled.append((pool, output))  # --grad_checkpoint would not find a hook's work when it recomputes
            else:
                pieces.extend(pool(output))

        with contextlib.ExitStack() as hooks:  # removed again, so that the encoder stays as it was for other users
            for path, pool in self._pools().items():
                hook = self.encoder.get_submodule(path).register_forward_hook(functools.partial(collect, pool))
                hooks.callback(hook.remove)
            last_bd = self.encoder(images_bchw)
        pieces += [piece for pool, output in unpooled for piece in pool(output)]
        return last_bd, torch.cat(pieces, dim=1)

    def _pools(self) -> dict[str, Pool]:
        if self.description.family == "vit":
            return dict.fromkeys(_vit_blocks(self.description), self._pool_tokens)
        return {stage.path: functools.partial(_pool_map, stage) for stage in self.description.stages}

    def _pool_tokens(self, tokens_bnd: Tensor) -> list[Tensor]:
        has_class_token, prefix = _prefix_tokens(self.encoder)
        tokens_bnd = _final_norm(self.encoder)(tokens_bnd.flatten(1, -2))
        mean_patch_bd = tokens_bnd[:, prefix:].mean(1)
        # A copy, since a view would keep all the tokens in memory.
        return [tokens_bnd[:, 0].clone(), mean_patch_bd] if has_class_token else [mean_patch_bd]


def map_widths(encoder: Any) -> list[int]:
    """The channels of each of `feature_maps`."""
    description: Description = encoder.description
    if description.family == "vit":
        return [getattr(encoder, "embed_dim", None) or encoder.hidden_dim] * len(_vit_blocks(description))
    return [stage.width for stage in description.stages]


def feature_maps(encoder: Any, images_bchw: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The encoder's vector, and (B, C, H, W) maps from the shallowest on: each stage's, or a ViT's patch tokens."""
    description: Description = encoder.description
    if description.family == "quick":
        maps = encoder.feature_maps(images_bchw)
        return maps[-1].mean((2, 3)), maps
    is_vit = description.family == "vit"
    outputs: list[Tensor] = []
    thread = _thread()

    def collect(module: nn.Module, inputs: Any, output: Tensor) -> None:
        if _thread() == thread:
            outputs.append(output)

    with contextlib.ExitStack() as hooks:
        for path in _vit_blocks(description) if is_vit else [stage.path for stage in description.stages]:
            hooks.enter_context(encoder.get_submodule(path).register_forward_hook(collect))
        last_bd = encoder(images_bchw)
    if not is_vit:
        return last_bd, [
            x.movedim(-1, 1) if stage.channels_last else x for stage, x in zip(description.stages, outputs)
        ]
    _, prefix = _prefix_tokens(encoder)
    rows = images_bchw.shape[2] // description.stride
    tokens = (_final_norm(encoder)(output.flatten(1, -2))[:, prefix:] for output in outputs)
    return last_bd, [tokens_bnd.mT.unflatten(2, (rows, -1)) for tokens_bnd in tokens]


def _thread() -> int:
    """A hook also sees the calls that other threads make of the same network. The compiler cannot trace this."""
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


def _pool_map(stage: Stage, feature_map: Tensor) -> list[Tensor]:
    positions = range(1, feature_map.ndim - 1) if stage.channels_last else range(2, feature_map.ndim)
    return [feature_map.mean(tuple(positions))]


def _vit_blocks(description: Description) -> list[str]:
    counts = {max(1, (description.depth * twelfths + 6) // 12) for twelfths in VIT_DEPTHS}  # rounded half up
    return [description.blocks[count - 1] for count in sorted(counts)]


def _prefix_tokens(vit: nn.Module) -> tuple[bool, int]:
    """Whether the first token in the blocks is a class token, and how many tokens come before the patches."""
    if hasattr(vit, "class_token"):  # torchvision's
        return True, 1
    prefix = getattr(vit, "num_prefix_tokens", 0)
    return prefix > 0 and getattr(vit, "cls_token", None) is not None, prefix


def _final_norm(vit: nn.Module) -> nn.Module:
    """timm has it before or after the pooling, and torchvision inside its `encoder`."""
    for path in ("norm", "fc_norm", "encoder.ln"):
        with contextlib.suppress(AttributeError):
            if not isinstance(norm := vit.get_submodule(path), nn.Identity):
                return norm
    return nn.Identity()
