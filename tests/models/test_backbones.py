"""What a backbone says of itself, its joined layers, and training only its end."""

import pytest
import torch
from torchvision.models.feature_extraction import create_feature_extractor

from diptych.configs.errors import UserError
from diptych.models.backbones.blocks import train_last_blocks
from diptych.models.backbones.description import describe
from diptych.models.backbones.encoders import get_encoder
from diptych.models.backbones.features import with_features
from diptych.models.layers.norms import GroupedBatchNorm


def images(size=32):
    return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "stem", "expected"),
    [
        ("ws_resnet18_gn", "small", ("resnet18", "resnet18_gn", "resnet", True, True, 8, 512, 8)),
        ("torchvision:resnet18", "standard", ("resnet18", "torchvision:resnet18", "resnet", False, False, 32, 512, 8)),
        ("ws_mini4", "standard", ("mini4", "mini4", "mini", True, False, 8, 16, 3)),
        ("mini4", "small", ("mini4", "mini4", "mini", False, False, 4, 16, 3)),
        ("quick4", "standard", ("quick4", "quick4", "quick", False, False, 8, 64, 4)),
        ("test_vit.r160_in1k", "standard", ("test_vit", "test_vit.r160_in1k", "vit", False, False, 16, 64, 6)),
        ("test_convnext", "standard", ("test_convnext", "test_convnext", "convnext", False, False, 32, 64, 9)),
        ("squeezenet1_1", "standard", ("squeezenet1_1", "squeezenet1_1", "other", False, False, 16, 512, 4)),
    ],
)
def test_a_backbone_describes_itself_without_drawing_random_numbers(name, stem, expected):
    describe.cache_clear()
    before = torch.get_rng_state()
    description = describe(name, stem)
    fields = ("architecture", "plain_name", "family", "standardized", "group_norm", "stride", "width", "depth")
    assert tuple(getattr(description, field) for field in fields) == expected
    assert torch.equal(torch.get_rng_state(), before)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(UserError, match=r"no model 'ws_resnet19'.*ws_resnet18"):
        describe("ws_resnet19")


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("torchvision:resnet18", ["layer1", "layer2", "layer3", "layer4"]),
        ("test_convnext", None),
        ("torchvision:mobilenet_v3_small", ["features.0", "features.1", "features.3", "features.8", "features.12"]),
    ],
)
def test_layers_join_the_pooled_stages(name, nodes):
    encoder = get_encoder(name, input_size=(64, 64)).eval()
    if nodes is None:
        maps = encoder.forward_intermediates(images(64), intermediates_only=True)
    else:
        maps = create_feature_extractor(encoder, nodes).eval()(images(64)).values()
    joined = with_features(encoder, "layers")
    last, layers = joined.forward_both(images(64))
    assert joined.layer_widths == [feature_map.shape[1] for feature_map in maps]
    torch.testing.assert_close(layers, torch.cat([feature_map.mean((2, 3)) for feature_map in maps], 1))
    assert torch.equal(last, encoder(images(64))) and with_features(encoder, "last") is encoder


@pytest.mark.parametrize(("name", "widths"), [("ws_quick4", [4, 8, 16, 64]), ("ws_mini4", [4, 8, 16])])
def test_layers_of_the_small_nets_come_after_each_relu_and_end_with_last(name, widths):
    encoder = get_encoder(name).eval()
    joined = with_features(encoder, "layers")
    layers = joined(images())
    assert joined.layer_widths == widths and layers.shape == (2, joined.feature_width) and layers.min() >= 0
    assert torch.equal(layers[:, -widths[-1] :], encoder(images()))


@pytest.mark.parametrize(
    ("name", "blocks"), [("vit_tiny_patch16_224", [4, 6, 8, 10, 12]), ("test_vit", [2, 3, 4, 5, 6])]
)
def test_layers_of_a_vit_are_class_token_and_mean_patch_at_five_depths(name, blocks):
    encoder = get_encoder(name, input_size=(32, 32)).eval()
    found = encoder.get_intermediate_layers(images(), [n - 1 for n in blocks], return_prefix_tokens=True, norm=True)
    expected = torch.cat([vector for patches, prefix in found for vector in (prefix[:, 0], patches.mean(1))], 1)
    torch.testing.assert_close(with_features(encoder, "layers")(images()), expected)


@pytest.mark.parametrize(
    ("name", "count", "trained"),
    [
        ("test_vit", 2, ("blocks.4.", "blocks.5.", "norm.")),
        ("ws_resnet18", 3, ("layer3.1.", "layer4.")),
        ("test_convnext", 1, ("stages.3.blocks.1.", "head.norm.")),
        ("ws_quick4", 2, ("conv3.", "bn3.", "conv4.", "bn4.")),
        ("mini4", 1, ("layer3.",)),
    ],
)
def test_only_the_last_blocks_learn(name, count, trained):
    encoder = get_encoder(name, input_size=(32, 32))
    train_last_blocks(encoder, count)
    if hasattr(encoder, "set_grad_checkpointing"):
        encoder.set_grad_checkpointing(True)
    encoder(images()).square().sum().backward()
    for key, parameter in encoder.named_parameters():
        assert parameter.requires_grad == (parameter.grad is not None) == key.startswith(trained), key
    for key, layer in encoder.named_modules():
        if isinstance(layer, GroupedBatchNorm):
            assert bool(layer.seen.any()) == f"{key}.".startswith(trained), key


def test_more_blocks_than_there_are_is_refused():
    with pytest.raises(UserError, match="has 3 blocks"):
        train_last_blocks(get_encoder("mini4"), 4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_vit,heads=2", "no option 'heads'.*num_heads"),
        ("test_vit,depth=0", "depth takes a whole number above 0"),
        ("mini4,depth=2", "Only the ResNets and timm's ViTs"),
        ("resnet18,layers=1-1", "same number of stages"),
        ("test_vit,num_heads=5", "cannot build"),
    ],
)
def test_bad_options_are_named(name, message):
    with pytest.raises(UserError, match=message):
        get_encoder(name)
