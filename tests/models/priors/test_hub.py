import pytest
from safetensors.torch import load_file, save_file

from fedbench.errors import UserError

diffusers = pytest.importorskip("diffusers")

TINY = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}


def save_autoencoder(directory):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    diffusers.AutoencoderKL(**TINY, **blocks).save_pretrained(directory)


@pytest.mark.parametrize("shape", [(3, 224, 224), (1, 28, 28)])
def test_sd_vae_has_one_latent_per_component(shape, load_settings, build_context, build_checked_prior, tmp_path):
    save_autoencoder(tmp_path)
    settings = load_settings("sd_vae", model=str(tmp_path), size=16, components=40, chunk=2)
    assert build_checked_prior(settings, build_context(shape, count=4)).latent == 40


def test_changed_weights_invalidate_the_cache(load_settings, build_context, tmp_path):
    settings, context = load_settings("sd_vae", model=str(tmp_path), size=8), build_context(count=4)
    for _ in range(2):
        save_autoencoder(tmp_path)
        settings(context)
        settings(context)
    assert len(list(context.cache.rglob("*.safetensors"))) == 2


def test_changed_config_invalidates_the_cache(load_settings, build_context, tmp_path):
    save_autoencoder(tmp_path)
    settings, context = load_settings("sd_vae", model=str(tmp_path), size=8), build_context(count=4)
    settings(context)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace("silu", "relu"))
    settings(context)
    assert len(list(context.cache.rglob("*.safetensors"))) == 2


def test_checkpoint_without_a_layer_is_refused(load_settings, build_context, tmp_path):
    save_autoencoder(tmp_path)
    path = tmp_path / "diffusion_pytorch_model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if "conv_out" not in name}, path)
    with pytest.raises(UserError, match=r"no weights .*conv_out"):
        load_settings("sd_vae", model=str(tmp_path), size=8)(build_context(count=4))


def test_ddpm_has_one_latent_per_noise_value(load_settings, build_context, build_checked_prior, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    diffusers.UNet2DModel(8, **TINY, **blocks).save_pretrained(tmp_path)
    diffusers.DDPMScheduler().save_pretrained(tmp_path)
    assert (
        build_checked_prior(load_settings("ddpm", model=str(tmp_path), steps=2), build_context((1, 28, 28))).latent
        == 3 * 8 * 8
    )


@pytest.mark.parametrize("name", ["sd_vae", "ddpm"])
def test_directory_without_a_model_raises_a_user_error(name, load_settings, build_context, tmp_path):
    with pytest.raises(UserError, match=r"attack\.prior\.model="):
        load_settings(name, model=str(tmp_path))(build_context())
