"""The way back from `transformers_layout.py`: a backbone's configuration and tensors as transformers wants them."""

import re
from typing import Any

import timm
import torch
from timm.layers import PatchEmbed
from timm.models.eva import Eva

from diptych.models.backbones.names import parse_name
from diptych.models.weights.folding import State
from diptych.models.weights.transformers_layout import (
    ACTIVATIONS,
    RESNET_KEYS,
    RESNETS,
    VIT_KEYS,
    Config,
    Unsupported,
    renamed_key,
)

THEIR_ACTIVATIONS = {ours: theirs for theirs, ours in ACTIVATIONS.items() if theirs != "swish"}


def transformers_config(encoder: Any) -> Config:
    """Raises Unsupported for a backbone of another family."""
    description = encoder.description
    if description.architecture in RESNETS.values():
        return _resnet_config(encoder)
    if isinstance(encoder, Eva) and "dinov3" in description.architecture:
        return _dinov3_config(encoder)
    if isinstance(encoder, timm.models.VisionTransformer) and type(encoder.patch_embed) is PatchEmbed:
        return _vit_config(encoder)
    raise Unsupported("Diptych writes its ResNet, ViT, DINOv2 and DINOv3 only")


def _resnet_config(resnet: Any) -> Config:
    if resnet.description.group_norm or resnet.conv1.kernel_size != (7, 7):
        raise Unsupported("its ResNets have BatchNorm and the standard stem")
    stages = resnet.description.stages
    return {
        "model_type": "resnet",
        "num_channels": resnet.conv1.in_channels,
        "embedding_size": resnet.conv1.out_channels,
        "hidden_sizes": [stage.width for stage in stages],
        "depths": [len(getattr(resnet, f"layer{number + 1}")) for number in range(len(stages))],
        "layer_type": "bottleneck" if hasattr(resnet.layer1[0], "conv3") else "basic",
    }


def _shared_config(vit: Any, gated: bool) -> Config:
    if vit.global_pool != "token":
        raise Unsupported("its ViTs give the class token, and this one a mean of patches")
    height, width = vit.patch_embed.img_size
    activation = parse_name(vit.description.name).options.get("act", "silu" if gated else "gelu")
    return {
        "hidden_size": vit.embed_dim,
        "num_hidden_layers": len(vit.blocks),
        "num_attention_heads": vit.description.heads,
        "num_channels": vit.patch_embed.proj.in_channels,
        "patch_size": vit.description.stride,
        "image_size": height if height == width else [height, width],
        "layer_norm_eps": vit.blocks[0].norm1.eps,
        "hidden_act": THEIR_ACTIVATIONS[activation],
    }


def _vit_config(vit: Any) -> Config:
    state = vit.state_dict()
    mlp = vit.blocks[0].mlp
    gated = mlp.fc1.out_features != mlp.fc2.in_features
    config = _shared_config(vit, gated) | {"qkv_bias": "blocks.0.attn.qkv.bias" in state}
    extras = [key for key in state if re.search(r"norm_pre|[qk]_norm|(attn|mlp)\.norm|dist_token", key)]
    if extras or "patch_embed.proj.bias" not in state:
        raise Unsupported("its ViTs are built differently")
    if "blocks.0.ls1.gamma" not in state:
        if vit.no_embed_class or vit.num_reg_tokens or gated:
            raise Unsupported("its ViTs are built differently")
        return config | {"model_type": "vit", "intermediate_size": mlp.fc2.in_features}
    ratio = round(mlp.fc2.in_features * (1.5 if gated else 1) / vit.embed_dim)
    config |= {"model_type": "dinov2", "mlp_ratio": ratio, "use_swiglu_ffn": gated}
    if vit.num_reg_tokens:
        config |= {"model_type": "dinov2_with_registers", "num_register_tokens": vit.num_reg_tokens}
    return config


def _dinov3_config(vit: Any) -> Config:
    mlp = vit.blocks[0].mlp
    gated = hasattr(mlp, "fc1_g")
    return _shared_config(vit, gated) | {
        "model_type": "dinov3_vit",
        "image_size": max(vit.patch_embed.img_size),  # its positions are computed for each input
        "intermediate_size": mlp.fc2.in_features,
        "use_gated_mlp": gated,
        "num_register_tokens": vit.num_prefix_tokens - 1,
        "rope_theta": float(vit.rope.temperature),
    }


def transformers_tensors(config: Config, state: State, wanted: State) -> State:
    """A tensor for each key of `wanted`, which is the state of transformers' model."""
    if config["model_type"] == "resnet":
        return {key: state[renamed_key(key, RESNET_KEYS)] for key in wanted}
    pieces = _in_pieces(state)
    width = config["hidden_size"]
    tensors = {}
    for key, blank in wanted.items():
        ours = renamed_key(key, VIT_KEYS)
        if ours == "pos_embed" and pieces[ours].shape != blank.shape:  # the class token has its position added already
            tensors[key] = torch.cat([torch.zeros(1, 1, width), pieces[ours]], dim=1)
        elif ours == "pooler.dense.weight":
            tensors[key] = torch.eye(width)
        elif ours.endswith(("bias", "mask_token", "reg_token")):  # what a backbone may lack
            tensors[key] = pieces.get(ours, torch.zeros_like(blank))
        elif ours in pieces and pieces[ours].shape == blank.shape:
            tensors[key] = pieces[ours]
        else:
            raise Unsupported(f"the backbone has nothing for its {key}")
    return tensors


def _in_pieces(state: State) -> State:
    """With what timm fuses also taken apart, under the names that VIT_KEYS make of transformers'."""
    pieces = dict(state)
    for key, value in state.items():
        if ".qkv." in key:
            pieces |= {key.replace("qkv", part): third for part, third in zip("qkv", value.chunk(3))}
        elif ".fc1." in key and value.shape[0] == 2 * state[key.rpartition("fc1.")[0] + "fc2.weight"].shape[1]:
            halves = zip(("gate_proj", "up_proj"), value.chunk(2))
            pieces |= {key.replace("fc1", part): half for part, half in halves}
        else:
            dinov3_keys = [(r"([qv])_bias", r"\1.bias"), (r"gamma_(\d)", r"ls\1.gamma"), ("fc1_g", "gate_proj")]
            pieces[renamed_key(key, [*dinov3_keys, ("fc1(_x)?", "up_proj")])] = value
    return pieces
