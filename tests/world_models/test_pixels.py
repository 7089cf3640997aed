import pytest
import torch
from torch.nn import functional

from rollhouse.agents.safedreamer.config import SafeDreamerConfig
from rollhouse.nn.layers import scale_pixels
from rollhouse.world_models.pixels import PixelDecoder, PixelEncoder, _patches


def frames(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(32, 32, 6), (1, 3, 1), (17, 64, 3), (63, 25, 4)])
def test_images_of_any_size_come_back_in_it(shape):
    features = PixelEncoder(shape, (8,), 4)(frames(2, *shape))
    assert features.shape == (2, 8) and PixelDecoder(8, shape, 4)(features).shape == (2, *shape)


def test_a_layer_on_patches_is_a_strided_convolution():
    images, kernel = frames(2, 7, 10, 3).double(), frames(5, 4, 4, 3).double()
    padded = functional.pad(images.permute(0, 3, 1, 2), (0, 2, 0, 1))
    expected = functional.conv2d(padded, kernel.permute(0, 3, 1, 2), stride=4).permute(0, 2, 3, 1)
    torch.testing.assert_close(_patches(images, 4) @ kernel.flatten(1).T, expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_pixels_are_standardised_and_the_frames_left_as_they_were(dtype):
    encoder, images = PixelEncoder((8, 8, 3), (8,), 4), frames(16, 8, 8, 3).to(dtype)
    encoder.normalizer.update(scale_pixels(images))
    standardized = encoder.standardize(images)
    torch.testing.assert_close(standardized, encoder.normalizer(scale_pixels(images)))


def test_a_run_of_the_first_release_keeps_its_convolutions():
    assert SafeDreamerConfig.from_settings(SafeDreamerConfig.migrated({})).cnn_depth == 0
