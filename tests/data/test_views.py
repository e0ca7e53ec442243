"""Views against torchvision's in distribution, and the device's against the loader's image by image."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms as T

from diptych.configs.settings import UserFlags
from diptych.data.views import on_device as device_views
from diptych.data.views import params as vp
from diptych.data.views.maker import EvalTransform, ViewMaker

COUNT = 1500
SAME = 0.075  # Kolmogorov-Smirnov distance; two samples of this size from one distribution pass 99.9% of the time


def picture(height=72, width=96, channels=3):
    """Coloured blobs with some fine texture."""
    rng = np.random.default_rng(0)
    coarse = torch.from_numpy(rng.uniform(50, 190, (1, channels, 4, 5)))
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")[0].permute(1, 2, 0).numpy()
    smooth = smooth + np.linspace(-30, 30, width)[:, None]  # so that a flip shows
    return (smooth + rng.normal(0, 12, (height, width, 1))).clip(0, 255).astype(np.uint8)


def maker(size=(48, 48), **settings):
    return ViewMaker.from_config(UserFlags(settings), size)


def statistics(views_nhwc):
    x = views_nhwc.astype(float)
    red, green, blue = x.mean((1, 2)).T
    return {
        "brightness": x.mean((1, 2, 3)),
        "contrast": x.mean(3).std((1, 2)),
        "saturation": np.ptp(x, axis=3).mean((1, 2)),
        "red - green": red - green,
        "blue - green": blue - green,
        "sharpness": np.abs(np.diff(x.mean(3), axis=2)).mean((1, 2)),
        "left - right": x[:, :, :24].mean((1, 2, 3)) - x[:, :, 24:].mean((1, 2, 3)),
    }


def test_moco_views_match_torchvisions_in_distribution():
    reference = T.Compose(
        [
            T.RandomResizedCrop(48, scale=(0.2, 1)),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(5, (0.1, 2))], 0.5),
            T.RandomHorizontalFlip(),
        ]
    )
    torch.manual_seed(0)
    image = picture()
    theirs = statistics(np.stack([reference(Image.fromarray(image)) for _ in range(COUNT)]))

    def distances(**settings):
        ours = statistics(maker(large_views=1, **settings)([image] * COUNT, np.arange(COUNT), 0, 0)[0])
        return {name: ks_2samp(ours[name], theirs[name]).statistic for name in ours}

    assert max((found := distances()).values()) < SAME, found
    for wrong in ({"blur_p": 0.2}, {"grey_p": 0.0}, {"brightness": 0.1}, {"flip_p": 0.0}):
        assert max(distances(**wrong).values()) > SAME, wrong


@pytest.mark.parametrize(("height", "width"), [(100, 100), (60, 200)])
def test_crop_boxes_match_torchvisions_in_distribution(height, width):
    torch.manual_seed(0)
    image = torch.empty(1, height, width)
    theirs = [T.RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(COUNT)]
    candidates = vp.crop_candidates(vp.uniforms(0, 0, np.arange(COUNT), 1)[:, 0], (0.2, 1), (32, 32))
    ours = [vp.crop_box(numbers, height, width, (32, 32)) for numbers in candidates]
    assert max(ks_2samp(a, b).statistic for a, b in zip(np.transpose(ours), np.transpose(theirs))) < SAME


def test_views_follow_from_seed_epoch_and_index_alone():
    image, views = picture(), maker()
    batch = views([image] * 3, np.array([5, 6, 7]), 1, 2)
    assert np.array_equal(views([image], np.array([7]), 1, 2)[1][0], batch[1][2])
    for seed, epoch in ((1, 3), (0, 2), (1 + 2**32, 2)):
        assert not np.array_equal(views([image], np.array([7]), seed, epoch)[1][0], batch[1][2])


@pytest.mark.parametrize("preset", list(vp.PRESETS))
@pytest.mark.parametrize(
    ("channels", "deep", "size"), [(3, False, (48, 48)), (3, True, (32, 48)), (13, True, (48, 48))]
)
def test_the_device_makes_the_loaders_views(preset, channels, deep, size):
    image = picture(channels=channels)
    images, indices = [image / np.float32(255) if deep else image] * 40, np.arange(40)
    settings = {"views": preset, "small_views": 1, "solarize_p": 0.3}
    expected, on_device = maker(size, **settings)(images, indices, 0, 0), maker(size, views_on="device", **settings)
    *crops, params = map(torch.from_numpy, on_device(images, indices, 0, 0))
    assert len(crops) == 3
    for number, (crop, view) in enumerate(zip(crops, expected)):
        found = device_views.finish(crop, params[:, number], on_device.strengths)
        np.testing.assert_allclose(found, view if deep else view / 255, atol=1e-4 if deep else 2 / 255)


def test_microscopy_views_turn_eight_ways_and_keep_the_hue():
    image = np.zeros((16, 16, 3), np.uint8)
    image[0, :5] = 120, 60, 30
    views = maker((16, 16), views="microscopy", crop=(1, 1), blur_p=0, contrast=0)([image] * 200, np.arange(200), 0, 0)[
        0
    ]
    assert len({(view[..., 0] > 0).tobytes() for view in views}) >= 8
    lit = views[views[..., 0] > 60].astype(float)
    np.testing.assert_allclose(lit[:, 1] / lit[:, 0], 0.5, atol=0.02)


def test_evaluation_crops_the_centre_and_leaves_the_right_size_alone():
    image = picture(48, 96)
    np.testing.assert_array_equal(EvalTransform((48, 48))([image])[0][0], image[:, 24:72])
    np.testing.assert_array_equal(EvalTransform((48, 96))([image])[0][0], image)
    expected = T.Compose([T.Resize(20), T.CenterCrop(20)])(Image.fromarray(image))
    assert np.abs(EvalTransform((20, 20))([image])[0][0] - np.asarray(expected, float)).mean() < 2.5


@pytest.mark.parametrize("seed", range(5))
def test_squash_is_pillows_filter_and_pad_keeps_the_proportions(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(1, 256, (*rng.integers(5, 300, 2), 1), dtype=np.uint8)
    expected = Image.fromarray(image[..., 0] / np.float32(255)).resize((24, 16), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(EvalTransform((16, 24), "squash")([image])[0][0, ..., 0], expected, atol=1e-4)
    filled = EvalTransform((64, 64), "pad")([image])[0][0, ..., 0] > 0
    sides = np.array([filled.any(1).sum(), filled.any(0).sum()])
    assert np.abs(sides - 64 * np.array(image.shape[:2]) / max(image.shape)).max() <= 0.5


@pytest.mark.parametrize("mode", ["squash", "pad"])
def test_a_training_view_of_the_whole_area_keeps_both_ends_of_a_long_image(mode):
    image = np.zeros((20, 400, 3), np.uint8)
    image[:, :4] = image[:, -4:] = 255
    maker = ViewMaker.from_config(UserFlags({"views": "crop", "crop": (1, 1), "large_views": 1}), (32, 32))
    maker.mode = mode
    [views] = maker([image] * 200, np.arange(200), 0, 0)
    assert (views[:, :, [0, -1]].max(1) > 30).all()
