"""Loading users' language models: adapters, incomplete checkpoints, tokenizers and provenance."""

import json
import shutil

import peft
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from fedbench._internal.provenance import collect_provenance
from fedbench.errors import UserError
from fedbench.models.language import pretrained
from fedbench.models.language.pretrained import resolve_source
from fedbench.models.language.settings import CausalModel
from tests.models.test_language import save_model

TOKENS = torch.tensor([[5, 9, 70, 31]])


def build_model(name, dtype="float32"):
    settings = {"rank": 2, "alpha": 4, "modules": "all-linear", "max_tokens": 64, "max_answer_tokens": 8}
    return CausalModel(name=str(name), dtype=dtype, **settings)((), 0).eval()


def save_adapter(base_directory, directory, config, token_count=None):
    """Return the logits of the adapted model, as PEFT computes them."""
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_pretrained(base_directory)
    if token_count:
        network.resize_token_embeddings(token_count, mean_resizing=False)
    adapted = peft.get_peft_model(network, config).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            weight += weight.requires_grad * 0.2 * torch.randn_like(weight)
    adapted.save_pretrained(directory)
    return adapted(TOKENS).logits


def remove_tensors(path, substring):
    weights = {name: value.clone() for name, value in load_file(path).items() if substring not in name}
    save_file(weights, path, {"format": "pt"})


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_logits(model, expected):
    torch.testing.assert_close(model.network(TOKENS).logits, expected, atol=1e-3, rtol=1e-3)


@pytest.fixture
def base(tmp_path):
    return save_model(tmp_path / "base", "llama")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "config", "token_count"),
    [
        ("llama", peft.LoraConfig(target_modules="all-linear"), None),
        ("llama", peft.LoraConfig(use_dora=True, modules_to_save=["lm_head"]), None),
        ("llama", peft.LoraConfig(), 300),
        ("llama", peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"]), 300),
        ("llama", peft.IA3Config(), None),
        ("gpt2", peft.LoraConfig(target_modules=["c_attn", "lm_head"]), None),
        ("gpt2", peft.LoraConfig(target_modules=["wte"]), None),
        ("gpt2", peft.LoraConfig(modules_to_save=["lm_head"]), None),
        ("gpt2", peft.LoraConfig(), 300),
    ],
)
def test_adapter_gives_the_logits_that_peft_gives(tmp_path, family, config, token_count):
    expected = save_adapter(save_model(tmp_path / "base", family), tmp_path / "adapter", config, token_count)
    model = build_model(tmp_path / "adapter")
    assert_logits(model, expected)
    with model.freeze_for_inference():
        assert_logits(model, expected)
    assert all("lora_" in name for name in model.state_dict())


def test_adapter_beside_its_base_model_is_applied_once(base):
    expected = save_adapter(base, base, peft.LoraConfig())
    update_json(base / "adapter_config.json", base_model_name_or_path="moved")
    assert_logits(build_model(base), expected)


def test_adapter_uses_its_own_tokenizer_if_it_has_one(base, tmp_path):
    save_adapter(base, tmp_path / "adapter", peft.LoraConfig())
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.eos_token = "a"
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert resolve_source(str(tmp_path / "adapter"), "float32", "model").load().tokenizer.eos_token == "a"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda base, adapter: remove_tensors(adapter / "adapter_model.safetensors", "v_proj"), "v_proj"),
        (lambda base, adapter: remove_tensors(adapter / "adapter_model.safetensors", "lm_head"), "lm_head"),
        (lambda base, adapter: remove_tensors(base / "model.safetensors", "up_proj"), "no weights for .*up_proj"),
        (lambda base, adapter: (adapter / "adapter_model.safetensors").write_bytes(b"0"), "model.name="),
        (lambda base, adapter: shutil.rmtree(base), "base_model_name_or_path="),
    ],
)
def test_incomplete_adapter_is_refused(base, tmp_path, damage, message):
    save_adapter(base, tmp_path / "adapter", peft.LoraConfig(modules_to_save=["lm_head"]))
    damage(base, tmp_path / "adapter")
    with pytest.raises(UserError, match=message):
        build_model(tmp_path / "adapter")


def test_prompt_tuning_adapter_is_refused(base, tmp_path):
    save_adapter(base, tmp_path / "adapter", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UserError, match="PromptTuningConfig"):
        build_model(tmp_path / "adapter")


@pytest.mark.parametrize("layer", ["lm_head", "layers.1.mlp"])
def test_checkpoint_without_a_layer_is_refused(base, layer):
    remove_tensors(base / "model.safetensors", layer)
    with pytest.raises(UserError, match=f"no weights for .*{layer}"):
        build_model(base)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2"])
def test_checkpoint_without_a_tokenizer_is_refused(tmp_path, family):
    for path in save_model(tmp_path, family).glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        build_model(tmp_path)


def test_sentencepiece_tokenizer_loads_as_vicuna_ships_it(base):
    for path in base.glob("tokenizer*"):
        path.unlink()
    sentences = ["what does the old fox eat", "the young owl eats mice", "where is the grey goat kept"]
    with (base / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "normalization_rule_name": "identity"}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences), model_writer=file, num_threads=1, minloglevel=2, **options
        )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False, "eos_token": "</s>"}
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = resolve_source(str(base), "float32", "model").load().tokenizer
    reference = sentencepiece.SentencePieceProcessor(model_file=str(base / "tokenizer.model"))
    for text in (*sentences, "the Käse"):
        assert tokenizer.encode(text) == reference.encode(text, add_bos=True)


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_resolved_dtype_is_recorded_on_every_load(base, monkeypatch, has_bfloat16, expected):
    monkeypatch.setattr(pretrained, "_has_native_bfloat16", lambda: has_bfloat16)
    for _ in range(2):
        with collect_provenance() as provenance:
            assert build_model(base, "auto").network.dtype == getattr(torch, expected)
        assert provenance.resolved_settings == {"model.dtype": expected}


def test_adapter_is_merged_in_float32_and_records_its_base(base, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "_has_native_bfloat16", lambda: True)
    save_adapter(base, tmp_path / "adapter", peft.LoraConfig())
    with collect_provenance() as provenance:
        build_model(tmp_path / "adapter", "auto")
    assert provenance.resolved_settings == {"model.dtype": "float32"}
    assert base in provenance.input_files


def test_hub_model_records_its_snapshot_and_revision(base, tmp_path, monkeypatch):
    repository, revision = tmp_path / "hub/models--example--tiny", "a" * 40
    shutil.copytree(base, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with collect_provenance() as provenance:
        build_model("example/tiny")
    assert provenance.input_files == {repository / "snapshots" / revision, repository / "refs/main"}


def test_changed_files_give_another_model_in_the_same_process(base, tmp_path):
    def reverse_columns():
        weights = load_file(base / "model.safetensors")
        save_file({name: value.flip(-1) for name, value in weights.items()}, base / "model.safetensors")

    adapter = tmp_path / "adapter"
    changes = [
        lambda: save_adapter(base, adapter, peft.LoraConfig()),
        lambda: update_json(adapter / "adapter_config.json", lora_alpha=1),
        lambda: update_json(base / "config.json", rms_norm_eps=0.1),
        reverse_columns,
    ]
    digests, logits = set(), set()
    for change in changes:
        change()
        model = build_model(adapter)
        digests.add(model.extra_repr())
        logits.add(model.network(TOKENS).logits.sum().item())
    assert len(digests) == len(logits) == len(changes)
