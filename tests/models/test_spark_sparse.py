"""The sparse encoder against the dense network, and the backbones that it refuses."""

import copy

import pytest
import timm
import torch
from timm.models.resnet import Bottleneck, ResNet
from torch import nn

from diptych.configs.errors import UserError
from diptych.models.backbones.encoders import get_encoder
from diptych.models.layers.norms import group_batch_norms
from diptych.models.methods.spark.sparse import Cells, SparseEncoder

LAYERS, STAGES = [f"layer{i}" for i in (4, 3, 2, 1)], [f"stages.{i}" for i in (3, 2, 1, 0)]
THIN = {"layers": (1, 1, 1, 1), "channels": (8, 16, 24, 32)}


def thin_resnet(**options):
    return ResNet(Bottleneck, num_classes=0, **THIN, **options)


def thin_convnext(name, **options):
    return timm.create_model(name, num_classes=0, depths=(1, 1, 2, 1), dims=(8, 16, 24, 32), **options)


FAMILIES = {
    "ws_resnet": (lambda: get_encoder("ws_resnet18"), LAYERS),
    "ws_resnet_gn": (lambda: get_encoder("ws_resnet18_gn"), LAYERS),
    "torchvision resnet": (lambda: get_encoder("torchvision:resnet18"), LAYERS),
    "mini": (lambda: get_encoder("ws_mini4"), LAYERS[1:]),
    "bottleneck": (thin_resnet, LAYERS),
    "resnet-d": (lambda: thin_resnet(stem_type="deep", stem_width=8, avg_down=True), LAYERS),
    "resnext": (lambda: thin_resnet(cardinality=4, base_width=16), LAYERS),
    "convnext": (lambda: thin_convnext("convnext_tiny"), STAGES),
    "convnext, LayerNorm2d": (lambda: thin_convnext("convnext_atto_ols"), STAGES),
    "convnext v2": (lambda: thin_convnext("convnextv2_atto"), STAGES),
    "BatchNormAct2d": (lambda: get_encoder("regnetx_002"), ["s4", "s3", "s2", "s1"]),
}


def enliven(backbone):
    """Gains that start at zero would hide their branches, and biases at zero would hide a missing mask."""
    with torch.no_grad():
        for name, tensor in backbone.double().state_dict().items():
            if tensor.ndim == 1:
                tensor.uniform_(0.5, 1.0) if name.endswith(("weight", "gamma", "var")) else tensor.normal_(0, 0.2)
    return backbone


def dense_features(backbone, names, images):
    seen = {}
    for name in names:
        backbone.get_submodule(name).register_forward_hook(lambda _, __, y, name=name: seen.update({name: y}))
    backbone(images)
    return [seen[name] for name in names]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_visible_rectangle_gives_the_dense_features_of_that_crop(family):
    build, names = FAMILIES[family]
    torch.manual_seed(0)
    sparse = SparseEncoder(enliven(build()))
    group_batch_norms(sparse, 2)
    dense, patch = copy.deepcopy(sparse.sp_cnn), sparse.patch
    images = torch.randn(4, 3, 2 * patch, 3 * patch, dtype=torch.float64)
    corners = [(0, 0), (1, 1), (0, 1), (1, 0)]  # each image shows its own 1x2 cells
    visible = Cells(torch.tensor([[3 * y + x + 1, 3 * y + x] for y, x in corners]), (2, 3), patch)

    def crop(maps):
        side = maps.shape[2] // 2
        return torch.stack([m[:, y * side :, x * side :][:, :side, : 2 * side] for m, (y, x) in zip(maps, corners)])

    for training in (True, False):
        with torch.no_grad():
            got = sparse.train(training)(images, visible)
            wanted = dense_features(dense.train(training), names, crop(images))
        for stack, features in zip(got, wanted, strict=True):
            assert (crop(visible.lay_out(stack)) - features).norm() < 1e-9 * features.norm()
        torch.testing.assert_close(dict(sparse.sp_cnn.named_buffers()), dict(dense.named_buffers()))


@pytest.mark.parametrize("seed", range(8))
def test_stacking_and_laying_out_keep_the_chosen_cells_and_fill_the_others(seed):
    torch.manual_seed(seed)
    batch, channels, rows, columns = torch.randint(1, 5, (4,)).tolist()
    side, keep = 2 ** (seed % 4), int(torch.randint(rows * columns, ())) + 1
    numbers = torch.rand(batch, rows * columns).argsort(1)[:, :keep]
    chosen = torch.zeros(batch, rows * columns).scatter(1, numbers, 1).view(batch, 1, rows, columns)
    chosen = torch.kron(chosen, torch.ones(side, side)).bool()
    maps, fill = torch.randn(batch, channels, rows * side, columns * side), torch.randn(1, channels, 1, 1)
    cells = Cells(numbers, (rows, columns), 8)
    assert torch.equal(cells.lay_out(cells.stack(maps), fill), torch.where(chosen, maps, fill))


def test_the_backbone_stays_a_plain_dense_network():
    backbone, images = get_encoder("ws_mini4").eval(), torch.randn(2, 3, 16, 16)
    before, kinds = backbone(images), [type(layer) for layer in backbone.modules()]
    SparseEncoder(backbone)(images, Cells(torch.tensor([[0], [3]]), (2, 2), 8))
    assert torch.equal(backbone(images), before)
    assert [type(layer) for layer in backbone.modules()] == kinds


class Roll(nn.Module):
    def forward(self, x):
        return x.roll(1, 3)


def with_hidden_roll():
    backbone = thin_resnet()  # the branch ends in a gain of zero
    backbone.layer2[0].act1 = Roll()
    return backbone


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: thin_resnet(block_args={"attn_layer": "se"}), r"layer1\.0\.se pools .* squeeze-excite"),
        (lambda: thin_resnet(block_args={"attn_layer": "eca"}), "squeeze-excite"),
        (lambda: get_encoder("torchvision:mobilenet_v3_small"), "squeeze-excite"),
        (lambda: get_encoder("test_vit", input_size=(64, 64)), "attention"),
        (lambda: thin_resnet(aa_layer=timm.layers.BlurPool2d), "mixes positions"),
        (with_hidden_roll, r"layer2\.0 mixes positions"),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.AdaptiveAvgPool2d(1)), "no stages"),
    ],
)
def test_a_backbone_that_cannot_be_masked_is_refused_with_the_reason(build, reason):
    with pytest.raises(UserError, match=reason):
        SparseEncoder(build())
