"""`--lora_rank`: a frozen weight W becomes W + UV, of which the thin matrices U and V learn.

Only a checkpoint holds the three apart. Everything that is saved for use holds their sum, under the plain key.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

State = dict[str, Tensor]
FUSED_ATTENTION = ("qkv.weight", "in_proj_weight")  # query, key and value in one matrix: in timm, in torchvision


class LowRankUpdate(nn.Module):
    """It starts as no change. A fused attention matrix gets one update for the query and one for the value."""

    def __init__(self, weight: Tensor, rank: int, is_fused: bool) -> None:
        super().__init__()
        updates, rows = (2, len(weight) // 3) if is_fused else (1, len(weight))
        columns = weight[0].numel()
        rank = min(rank, rows, columns)
        self.up = nn.Parameter(weight.new_zeros(updates, rows, rank))
        self.down = nn.Parameter(weight.new_empty(updates, rank, columns).normal_(std=columns**-0.5))

    def forward(self, weight: Tensor) -> Tensor:
        return _updated(weight, self.up, self.down)


def _updated(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    update = up @ down
    if len(update) == 2:
        update = torch.stack([update[0], torch.zeros_like(update[0]), update[1]])
    return weight + update.reshape(weight.shape)


def add_low_rank_updates(block: nn.Module, rank: int) -> None:
    """For the query and the value if the block has fused attention, and otherwise for all its matrices and filters."""
    weights = {name: weight for name, weight in block.named_parameters() if name.endswith("weight") and weight.ndim > 1}
    fused = [name for name in weights if name.endswith(FUSED_ATTENTION)]
    for name in fused or weights:
        path, _, attribute = name.rpartition(".")
        update = LowRankUpdate(weights[name], rank, is_fused=bool(fused))
        parametrize.register_parametrization(block.get_submodule(path), attribute, update)


def merged(state: State) -> State:
    """The state of the plain network that computes the same."""
    plain = {}
    for key, value in state.items():
        if "parametrizations." not in key:
            plain[key] = value
        elif key.endswith(".original"):
            owner = key.removesuffix("original")
            plain[_plain_key(key)] = _updated(value, state[f"{owner}0.up"], state[f"{owner}0.down"])
    return plain


def load_plain(network: nn.Module, state: State) -> None:
    """Load a plain network's state. Any updates stay as they are."""
    own = network.state_dict()
    keys = {_plain_key(key): key for key in own}
    network.load_state_dict(own | {keys[key]: value for key, value in state.items()})


def _plain_key(key: str) -> str:
    return key.replace("parametrizations.", "").removesuffix(".original") if key.endswith(".original") else key
