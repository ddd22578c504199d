import sys
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision import models

from fedbench.errors import UserError
from fedbench.models.normalization import NormalizedModel
from fedbench.models.settings import Custom
from tests.helpers import build_test_experiment

RGB_SHAPE, MNIST_SHAPE = (3, 32, 32), (1, 28, 28)
FACTORIES = """
from torch import nn

def build(): return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 5))
def return_none(): build()
def require_argument(classes): return build()
def build_convolution(): return nn.Conv2d(3, 5, 1)
instance = build()
"""


@cache
def load_settings(name, *overrides):
    return build_test_experiment(f"model={name}", *overrides).model


@pytest.fixture
def custom(tmp_path):
    (tmp_path / "nets.py").write_text(FACTORIES)
    return lambda function, **options: Custom(factory=f"{tmp_path}/nets.py:{function}", **options)


def test_normalization_broadcasts_grayscale_and_adds_no_state():
    model, gray = NormalizedModel(nn.Identity(), [0, 0.5, 1], [1, 0.5, 2]), torch.rand(2, 1, 4, 4)
    torch.testing.assert_close(model(gray), torch.cat([gray, 2 * gray - 1, (gray - 1) / 2], 1))
    assert not model.state_dict()


@pytest.mark.parametrize("shape", [RGB_SHAPE, MNIST_SHAPE])
@pytest.mark.parametrize("name", ["resnet18", "lenet", "small_vit"])
def test_every_parameter_of_a_new_model_gets_a_gradient(name, shape):
    model = load_settings(name)(shape, 7)
    assert isinstance(model, NormalizedModel) and model.training
    scores = model(torch.rand(2, *shape))
    cross_entropy(scores, torch.tensor([0, 6])).backward()
    assert scores.shape == (2, 7)
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_cifar_resnet18_differs_from_torchvision_only_in_its_stem():
    network = load_settings("resnet18_cifar")(MNIST_SHAPE, 2).network
    expected_shapes = {name: value.shape for name, value in models.resnet18(num_classes=2).state_dict().items()}
    expected_shapes["conv1.weight"] = (64, 3, 3, 3)
    assert {name: value.shape for name, value in network.state_dict().items()} == expected_shapes
    assert network.conv1.weight.std().item() == pytest.approx((2 / (64 * 9)) ** 0.5, rel=0.1)
    assert nn.Sequential(*list(network.children())[:-2])(torch.rand(1, *RGB_SHAPE)).shape == (1, 512, 4, 4)


def test_resnet18_matches_torchvision_after_validation():
    with torch.random.fork_rng():
        model = load_settings("resnet18")(RGB_SHAPE, 2)
    torch.testing.assert_close(model.network.state_dict(), models.resnet18(num_classes=2).state_dict())
    assert model.mean.flatten().tolist() == model.std.flatten().tolist() == [0.5] * 3


def test_lenet_has_the_published_layers_and_weights():
    state = load_settings("lenet").build_network(RGB_SHAPE, 100).state_dict()
    assert (state["body.4.weight"].shape, state["fc.0.weight"].shape) == ((12, 12, 5, 5), (100, 768))
    assert all(0.1 < value.abs().max() <= 0.5 for value in state.values())


@pytest.mark.parametrize("classes", [3, 1000])
@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "squeezenet1_1"])
def test_pretrained_torchvision_weights_set_the_normalization(monkeypatch, name, classes):
    weights = models.get_model(name).state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    model = load_settings("torchvision", f"model.name={name}", "model.pretrained=true")(RGB_SHAPE, classes)
    state = model.network.state_dict()
    assert sum(not torch.equal(state[key], weights[key]) for key in weights) == (0 if classes == 1000 else 2)
    assert model.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert model(torch.rand(2, *RGB_SHAPE)).shape == (2, classes)


def test_auxiliary_heads_are_dropped():
    model = load_settings("torchvision", "model.name=googlenet", "+model.options.init_weights=false")(RGB_SHAPE, 3)
    assert model(torch.rand(2, *RGB_SHAPE)).shape == (2, 3)


def test_timm_applies_options_and_pretrained_normalization(monkeypatch):
    timm = pytest.importorskip("timm")
    build = partial(load_settings, "timm", "model.name=timm/test_vit.r160_in1k", "+model.options.img_size=32")
    assert build("model.mean=[0,0,0]")(RGB_SHAPE, 3)(torch.rand(2, *RGB_SHAPE)).shape == (2, 3)
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
    assert build("model.mean=[0,0,0]", "model.pretrained=true")(RGB_SHAPE, 3).mean.flatten().tolist() == [0.5] * 3
    for name, message in (("resnet_18", "nearest are resnet18"), ("resnet18.nothing", "nothing")):
        with pytest.raises(UserError, match=message):
            load_settings("timm", f"model.name={name}")(RGB_SHAPE, 3)


def test_missing_timm_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UserError, match=r"\[hub\]"):
        load_settings("timm")(RGB_SHAPE, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("torchvision model.name=resnet_18", "nearest are resnet18"),
        ("torchvision model.name=fcn_resnet50", "not one of torchvision's classifiers"),
        ("torchvision +model.options.depth=3", "depth"),
        ("small_vit model.patch=5", "multiple of model.patch=5"),
        ("small_vit model.heads=5", "multiple of heads"),
        ("lenet model.mean=[0,0]", "one entry, or three"),
        ("custom", "needs model.factory"),
    ],
)
def test_invalid_settings_raise_user_errors(overrides, message):
    with pytest.raises(UserError, match=message):
        load_settings(overrides)(RGB_SHAPE, 3)


def test_custom_network_keeps_parameter_names_and_is_not_normalized_by_default(custom):
    assert list(custom("build").build_network(MNIST_SHAPE, 1000).state_dict()) == ["1.weight", "1.bias"]
    images = torch.rand(2, *RGB_SHAPE)
    unnormalized, centered = custom("build")(RGB_SHAPE, 2), custom("build", mean=[0.5], std=[0.5])(RGB_SHAPE, 5)
    torch.testing.assert_close(unnormalized(images), unnormalized.network(images))
    torch.testing.assert_close(centered(images), centered.network(2 * images - 1))


@pytest.mark.parametrize(
    ("function", "shape", "classes", "message"),
    [
        ("absent", RGB_SHAPE, 2, "cannot be loaded"),
        ("return_none", RGB_SHAPE, 2, "returned NoneType"),
        ("require_argument", RGB_SHAPE, 2, "needs no arguments"),
        ("instance", RGB_SHAPE, 2, "Name a function"),
        ("build_convolution", RGB_SHAPE, 2, "class scores"),
        ("build", MNIST_SHAPE, 2, "cannot take 1 x 28 x 28"),
        ("build", RGB_SHAPE, 10, "5 outputs, but the dataset has 10"),
    ],
)
def test_invalid_custom_network_raises_a_user_error(custom, function, shape, classes, message):
    with pytest.raises(UserError, match=message):
        custom(function)(shape, classes)
