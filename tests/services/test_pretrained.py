import json
import math
import shutil
import string
from dataclasses import replace

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from fedbench.data.speech.audio import SAMPLE_RATE, read_audio
from fedbench.errors import UserError
from fedbench.services.decoding import (
    EXTRA_TOKENS,
    LETTERS_PER_SECOND,
    MAX_CHUNK_LENGTH,
    split_waveform,
    transcribe_in_chunks,
)
from fedbench.services.pretrained import CachedRecognizer, load_decoder
from fedbench.tasks.transcripts import Answer, Hypothesis

LETTERS = list(string.ascii_lowercase)
SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
END, START, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMESTAMPS = range(len(LETTERS), len(LETTERS) + len(SPECIAL))
TOKEN_IDS = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": START}
TRANSFORMER = {"vocab_size": 32, "d_model": 8, "init_std": 0.5} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 1), ("ffn_dim", 8))
}


def build_letter_tokenizer():
    vocabulary = {token: number for number, token in enumerate(LETTERS + SPECIAL)}
    return hf.WhisperTokenizer(vocab=vocabulary, merges=[], additional_special_tokens=SPECIAL[1:])


def save_pretrained(directory, *parts):
    for part in parts:
        part.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("ctc")
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *LETTERS]
    (directory / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = hf.Wav2Vec2Config(vocab_size=len(tokens), conv_dim=[8] * 7, num_conv_pos_embeddings=4, **sizes)
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(directory / "vocab.json"))
    return save_pretrained(directory, hf.Wav2Vec2ForCTC(config), hf.Wav2Vec2FeatureExtractor(), tokenizer)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """The model never emits the end token, like a real model in a repetition loop."""
    torch.manual_seed(0)
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**TRANSFORMER, **TOKEN_IDS, begin_suppress_tokens=None))
    model.generation_config = hf.GenerationConfig(
        **TOKEN_IDS,
        suppress_tokens=list(range(END, NO_TIMESTAMPS + 1)),
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
    )
    return save_pretrained(
        tmp_path_factory.mktemp("whisper"), model, hf.WhisperFeatureExtractor(), build_letter_tokenizer()
    )


@pytest.fixture(scope="module")
def speech2text(tmp_path_factory):
    torch.manual_seed(0)
    model = hf.Speech2TextForConditionalGeneration(hf.Speech2TextConfig(**TRANSFORMER, **TOKEN_IDS, conv_channels=8))
    return save_pretrained(
        tmp_path_factory.mktemp("speech2text"), model, hf.Speech2TextFeatureExtractor(), build_letter_tokenizer()
    )


def load_float32_decoder(directory):
    return replace(load_decoder(directory, torch.device("cpu"), None), bfloat16=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("model_type", ["ctc", "whisper", "speech2text"])
def test_transcript_is_independent_of_its_batch(request, model_type, open_spec, write_noise, tmp_path, monkeypatch):
    if model_type == "speech2text":  # Whisper keeps the real limit, which exceeds its maximum length
        monkeypatch.setattr("fedbench.services.decoding.LETTERS_PER_SECOND", 2)
    utterances = [
        write_noise("long", 31),
        write_noise("empty", 0),
        write_noise("silent", 1, level=0),
        write_noise("short", 0.5),
    ]
    directory = request.getfixturevalue(model_type)
    random_state = torch.get_rng_state()
    recognizer = open_spec(directory)
    batched = recognizer(utterances)
    assert all(0 < answer.confidence <= 1 for answer in batched)
    assert torch.equal(torch.get_rng_state(), random_state)
    shutil.rmtree(tmp_path / "cache")
    [single] = recognizer(utterances[-1:])
    assert single.text == batched[-1].text
    assert single.confidence == pytest.approx(batched[-1].confidence, abs=1e-4)


def test_ctc_decoding_matches_transformers(ctc, write_noise):
    waveform = read_audio(write_noise("a", 1))
    [hypothesis] = load_float32_decoder(ctc)([waveform])
    assert (
        hypothesis.text
        == hf.pipeline("automatic-speech-recognition", str(ctc), device="cpu")(waveform.numpy())["text"]
        != ""
    )


def test_whisper_matches_greedy_generation_and_stops_at_the_token_limit(whisper, write_noise):
    decoder, waveform, limit = (
        load_float32_decoder(whisper),
        read_audio(write_noise("a", 1)),
        EXTRA_TOKENS + LETTERS_PER_SECOND,
    )
    expected = decoder.model.generate(
        **decoder.extract_features(waveform),
        task="transcribe",
        max_new_tokens=limit,
        output_scores=True,
        return_dict_in_generate=True,
    )
    [hypothesis] = decoder([waveform])
    assert hypothesis.text == decoder.tokenizer.decode(expected.sequences[0], skip_special_tokens=True)
    assert len(hypothesis.text) == limit
    assert hypothesis.log_probabilities == pytest.approx(
        torch.cat(expected.scores).log_softmax(1).amax(1).tolist(), abs=1e-4
    )


def test_whisper_uses_the_language(whisper, open_spec, write_noise):
    utterances = [write_noise("a", 0.2)]
    assert open_spec(whisper, language="en")(utterances) != open_spec(whisper, language="de")(utterances)
    with pytest.raises(UserError, match="klingon"):
        open_spec(whisper, language="klingon")(utterances)


def test_long_recording_is_split_at_a_pause_and_rejoined():
    waveform = torch.ones(50 * SAMPLE_RATE)
    waveform[25 * SAMPLE_RATE : 26 * SAMPLE_RATE] = 0
    first, second = split_waveform(waveform)
    assert (
        first[-1] == second[0] == 0
        and len(first) <= MAX_CHUNK_LENGTH
        and torch.equal(torch.cat([first, second]), waveform)
    )
    hypotheses = [Hypothesis(" a", [-1.0]), Hypothesis("b ", [-2.0, -3.0]), Hypothesis("", [0.0])]
    assert transcribe_in_chunks(lambda _: hypotheses, [waveform, waveform[:9]]) == [
        Answer("a b", math.exp(-2)),
        Answer("", 1),
    ]


def test_only_uncached_audio_is_transcribed(tmp_path, write_noise):
    queried_lengths = []

    def transcribe(waveforms):
        queried_lengths.extend(map(len, waveforms))
        return [Answer(f"é{len(waveform)}", 0.5) for waveform in waveforms]

    CachedRecognizer(transcribe, tmp_path / "answers")([write_noise("a", 0.1)])
    answers = CachedRecognizer(transcribe, tmp_path / "answers")(
        [write_noise("a", 0.2), write_noise("renamed", 0.1), write_noise("b", 0.2)]
    )
    assert [answer.text for answer in answers] == ["é3200", "é1600", "é3200"]
    assert queried_lengths == [1600, 3200]


def test_corrupt_entry_is_recomputed_and_cache_hit_writes_nothing(tmp_path, write_noise):
    recognizer, utterances = (
        CachedRecognizer(lambda _: [Answer("one", 0.5)], tmp_path / "answers"),
        [write_noise("a", 0.1)],
    )
    expected = recognizer(utterances)
    (entry,) = recognizer.directory.iterdir()
    for damaged in (entry.read_bytes()[:-4], entry.read_bytes().replace(b"one", b"two")):
        entry.write_bytes(damaged)
        assert recognizer(utterances) == expected
    modification_times = [path.stat().st_mtime_ns for path in (entry, entry.parent)]
    assert replace(recognizer, transcribe=None)(utterances) == expected
    assert [path.stat().st_mtime_ns for path in (entry, entry.parent)] == modification_times


def test_adapter_matches_its_merged_model(ctc, open_spec, write_noise, tmp_path):
    utterances, answers = [write_noise("a", 0.5)], set()
    for seed in range(2):
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        adapted = peft.get_peft_model(hf.Wav2Vec2ForCTC.from_pretrained(ctc), config)
        adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        adapted.merge_and_unload().save_pretrained(shutil.copytree(ctc, tmp_path / f"merged{seed}"))
        [answer] = open_spec(tmp_path / "adapter")(utterances)
        assert [answer] == open_spec(tmp_path / f"merged{seed}")(utterances)
        answers.add(answer.text)
    assert len(answers) == 2


def test_cache_is_keyed_by_weights_and_not_by_directory(ctc, open_spec, write_noise, tmp_path):
    copy, utterances = shutil.copytree(ctc, tmp_path / "copy"), [write_noise("a", 0.5)]
    assert open_spec(copy).directory == open_spec(ctc).directory
    before = open_spec(copy)(utterances)
    weights = load_file(ctc / "model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, copy / "model.safetensors")
    assert open_spec(copy)(utterances) != before


def test_model_without_trained_head_raises(ctc, open_spec, tmp_path):
    copy, weights = shutil.copytree(ctc, tmp_path / "copy"), load_file(ctc / "model.safetensors")
    save_file({name: value for name, value in weights.items() if "lm_head" not in name}, copy / "model.safetensors")
    with pytest.raises(UserError, match="no weights for lm_head"):
        open_spec(copy)


def test_pickled_weights_and_custom_code_raise(ctc, open_spec, tmp_path):
    copy = shutil.copytree(ctc, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(ctc / "model.safetensors"), copy / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"model\.safetensors"):
        open_spec(copy)
    (copy / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="custom code"):
        open_spec(copy)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("spec", ["nobody/nothing", "./no/such/directory"])
def test_unknown_model_error_lists_supported_forms(open_spec, spec):
    with pytest.raises(UserError, match=rf"{spec} should be .*file\.py:function"):
        open_spec(spec)
