import copy
import pickle

import pytest
import torch

from conftest import TINY_VIT
from diptych.engine.inference.packed_weights import pack_weights
from diptych.models.backbones.encoders import get_encoder


@pytest.mark.parametrize("name", ["mini8", "quick8", f"{TINY_VIT},grid=5", "convnext_atto", "mobilenetv3_small_050"])
def test_packed_weights_give_the_same_features_at_any_batch_and_in_a_copy(name):
    torch.manual_seed(0)
    plain = get_encoder(name, input_size=(64, 64)).eval().requires_grad_(False).to(memory_format=torch.channels_last)
    pack_weights(packed := copy.deepcopy(plain))
    for count in (1, 3):
        images_bchw = torch.randn(count, 64, 64, 3).permute(0, 3, 1, 2)
        with torch.inference_mode(), torch.profiler.profile() as profile:
            torch.testing.assert_close(packed(images_bchw), plain(images_bchw), rtol=1e-4, atol=1e-4)
        assert any("_pointwise" in event.name for event in profile.events()) == torch.backends.mkldnn.is_available()
    torch.testing.assert_close(pickle.loads(pickle.dumps(packed))(images_bchw), plain(images_bchw))
