import pytest
import torch
from pydantic import ValidationError

from fedbench.errors import UserError

SOURCE = """
from torch import nn

def flat():
    return nn.Linear(128, 48)

def plain():
    return nn.Sequential(flat(), nn.BatchNorm1d(48), nn.Tanh(), nn.Unflatten(1, (3, 4, 4)))

class GrayLevels(nn.Module):
    def forward(self, latents, labels):
        return (latents[:, 0].sigmoid() + 254 * labels).view(-1, 1, 1, 1)

def number():
    return 3

def require_argument(size):
    return plain()
"""


@pytest.fixture
def custom(load_settings, tmp_path):
    (tmp_path / "nets.py").write_text(SOURCE)
    return lambda function, **changes: load_settings("custom", factory=f"{tmp_path}/nets.py:{function}", **changes)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
def test_output_is_converted_and_resized(shape, custom, build_context, build_checked_prior):
    build_checked_prior(custom("plain"), build_context(shape))


def test_labels_and_output_range_are_applied(custom, build_context, build_checked_prior):
    prior = build_checked_prior(custom("GrayLevels", conditional=True, output_range=[0, 255]), build_context())
    images = prior(torch.zeros(2, 128), torch.tensor([0, 1]))
    assert images.mean([1, 2, 3]).tolist() == pytest.approx([0, 1], abs=0.01)


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        ("absent", {}, "cannot be loaded"),
        ("require_argument", {}, "called with no arguments"),
        ("number", {}, "torch.nn.Module, not int"),
        ("plain", {"latent": 5}, "N x 5 latents"),
        ("GrayLevels", {}, "attack.prior.conditional"),
        ("flat", {}, r"returned \[4, 48\]"),
        ("plain", {"output_range": [0, 1]}, r"output_range is \[0,1\]"),
    ],
)
def test_invalid_generator_raises_a_user_error(function, changes, message, custom, build_context):
    with pytest.raises(UserError, match=message):
        custom(function, **changes)(build_context())


def test_incomplete_settings_are_rejected(load_settings, build_context):
    with pytest.raises(UserError, match=r"needs attack\.prior\.factory"):
        load_settings("custom")(build_context())
    with pytest.raises(ValidationError, match="black and white"):
        load_settings("custom", output_range=[1, 0])
