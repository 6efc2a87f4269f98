import numpy as np
import pytest
from PIL import Image

from cst_d2.data.images import read_image, read_sample_image, to_tensor
from cst_d2.structures.dataset import Sample
from cst_d2.utils.errors import UserError

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)


def test_read_image_is_where_the_docs_say(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), PIXELS)


def test_a_samples_image_may_be_reduced_but_must_have_its_stated_size(tmp_path):
    Image.new("RGB", (101, 67)).save(tmp_path / "a.jpg")
    assert read_sample_image(Sample(str(tmp_path / "a.jpg"), 101, 67), at_least=16).shape == (17, 26, 3)
    with pytest.raises(UserError, match=r"a\.jpg is not of its stated size, 67×101"):
        read_sample_image(Sample(str(tmp_path / "a.jpg"), 67, 101))


@pytest.mark.parametrize(("image_format", "channels"), [("RGB", [0, 1, 2]), ("BGR", [2, 1, 0])])
def test_a_tensor_has_its_channels_first_and_in_the_models_order(image_format, channels):
    assert np.array_equal(to_tensor(PIXELS, image_format), PIXELS.transpose(2, 0, 1)[channels])
