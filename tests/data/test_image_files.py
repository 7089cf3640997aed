import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from rollhouse.data.coco import read_coco
from rollhouse.data.pictures import read_picture

UPRIGHT = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)
STORED = np.rot90(UPRIGHT)


@pytest.fixture
def photo(tmp_path):
    """As a phone saves a portrait: sideways, with a tag that says how to turn it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(STORED).save(tmp_path / "photo.png", exif=exif)
    return tmp_path / "photo.png"


def test_a_photo_is_read_upright(photo):
    assert np.array_equal(read_picture(photo), UPRIGHT)


@pytest.mark.parametrize("labelled", [UPRIGHT, STORED])
def test_coco_frames_are_turned_as_they_were_labelled(photo, labelled):
    height, width, _ = labelled.shape
    images = [{"id": 1, "file_name": photo.name, "width": width, "height": height}]
    file = photo.with_name("labels.json")
    file.write_text(json.dumps({"images": images, "annotations": [], "categories": [{"id": 1, "name": "mug"}]}))
    assert np.array_equal(read_coco(file).frames((height, width))[0], labelled)
