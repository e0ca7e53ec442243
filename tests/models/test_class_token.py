"""The short way to a ViT's class token, against timm's forward pass."""

import pytest
import torch

from diptych.models.backbones.class_token import encode_vector
from diptych.models.backbones.encoders import get_encoder


@pytest.fixture(params=["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2", "vit_tiny_patch16_224"])
def vit(request):
    torch.manual_seed(0)
    vit = get_encoder(f"{request.param},embed_dim=24,depth=3,patch_size=4,num_heads=2,grid=5", input_size=(16, 16))
    for parameter in vit.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return vit


def test_the_vector_and_its_gradients_are_timms_and_the_last_block_sees_one_token(vit):
    images_bchw, seen = torch.randn(3, 3, 16, 16, dtype=torch.float64), []
    vit.double().blocks[-1].mlp.register_forward_hook(lambda module, inputs, output: seen.append(output.shape[1]))
    expected, found = vit(images_bchw), encode_vector(vit, images_bchw)
    gradients = (torch.autograd.grad(vector.square().sum(), list(vit.parameters())) for vector in (expected, found))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients)
    assert seen[0] > 16 and seen[1] == 1


def test_in_bf16_it_differs_by_rounding(vit):
    expected = vit(images_bchw := torch.randn(3, 3, 16, 16))
    with torch.autocast("cpu", torch.bfloat16):
        found = encode_vector(vit, images_bchw)
    assert (found - expected).norm() < 0.02 * expected.norm()
