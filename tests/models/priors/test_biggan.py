import pytest
import torch

from fedbench.errors import UserError

biggan = pytest.importorskip("pytorch_pretrained_biggan")


@pytest.fixture
def network(tmp_path):
    """A tiny random BigGAN, saved as the published ones are."""
    layers = [(True, 16, 8), (True, 8, 4), (False, 4, 2), (False, 2, 1)]
    config = biggan.BigGANConfig(16, channel_width=4, num_classes=2, layers=layers, attention_layer_position=1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = biggan.BigGAN(config)
        torch.nn.init.constant_(network.generator.bn.weight, 0.1)  # the library leaves these two uninitialized
        torch.nn.init.zeros_(network.generator.bn.bias)
        network(torch.randn(1, 128), torch.eye(2)[:1], 1.0)  # settles the spectral norms
    (tmp_path / "config.json").write_text(config.to_json_string())
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    return network.eval()


def test_network_input_is_truncated_tanh(network, load_settings, build_context, build_checked_prior, tmp_path):
    settings = load_settings("biggan", path=str(tmp_path), truncation=0.5, chunk=1)
    build_checked_prior(settings, build_context((1, 28, 28)))
    latents = torch.randn(2, 128)
    images = settings(build_context((3, 16, 16)))(latents, torch.tensor([0, 1]))
    torch.testing.assert_close(images, (network(0.5 * latents.tanh(), torch.eye(2), 0.5) + 1) / 2)


def test_errors_give_the_download_url(load_settings, build_context, tmp_path):
    for path in (None, str(tmp_path)):
        with pytest.raises(UserError, match=r"biggan-deep-256-pytorch_model\.bin"):
            load_settings("biggan", path=path)(build_context())


def test_invalid_weights_are_rejected(network, load_settings, build_context, tmp_path):
    settings, weights = load_settings("biggan", path=str(tmp_path)), tmp_path / "pytorch_model.bin"
    with pytest.raises(UserError, match="generates 2 classes and the dataset has 3"):
        settings(build_context(classes=3))
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(UserError, match="no usable BigGAN"):
        settings(build_context())
    torch.save(torch.nn.Identity(), weights)
    with pytest.raises(UserError, match="UnpicklingError"):
        settings(build_context())
    state = network.state_dict()
    del state["embeddings.weight"]
    torch.save(state, weights)
    with pytest.raises(UserError, match=r"such as embeddings\.weight"):
        settings(build_context())
