import csv
import math
import string
from dataclasses import replace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from fedbench.config import compose
from fedbench.data.speech.audio import SAMPLE_RATE
from fedbench.data.speech.corpus import Utterance
from fedbench.data.speech.features import load_speech
from fedbench.data.speech.synthetic import generate_corpus
from fedbench.errors import UserError
from fedbench.job import run_job
from fedbench.models.whisper import EXTRA_TOKENS, STEPS_PER_TOKEN, WhisperRecognizer
from fedbench.models.whisper_loading import build_state_loader, load_whisper
from fedbench.services.recognisers import open_recogniser
from fedbench.tasks.speech import Recording, Speech, Transcription
from fedbench.tasks.transcripts import normalize_text

TOKENS = [*string.ascii_lowercase, "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"]  # the byte-level token of a space
SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
END, *PROMPT = range(len(TOKENS), len(TOKENS) + len(SPECIAL))
WINDOW_SECONDS = 3
TASK = Transcription(string.ascii_lowercase + " ")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A randomly initialized Whisper with two layers in the encoder and in the decoder."""
    torch.manual_seed(0)
    token_ids = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": PROMPT[0]}
    sizes = {
        f"{half}_{name}": size
        for half in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = hf.WhisperConfig(
        vocab_size=len(TOKENS + SPECIAL),
        d_model=16,
        init_std=0.3,
        max_source_positions=50 * WINDOW_SECONDS,
        begin_suppress_tokens=None,
        **sizes,
        **token_ids,
    )
    network = hf.WhisperForConditionalGeneration(config)
    network.generation_config = hf.GenerationConfig(
        **token_ids,
        is_multilingual=True,
        lang_to_id={"<|en|>": PROMPT[1]},
        task_to_id={"transcribe": PROMPT[2]},
        no_timestamps_token_id=PROMPT[3],
    )
    vocabulary = {token: index for index, token in enumerate(TOKENS + SPECIAL)}
    tokenizer = hf.WhisperTokenizer(vocab=vocabulary, merges=[], additional_special_tokens=SPECIAL[1:])
    directory = tmp_path_factory.mktemp("whisper")
    for part in (network, hf.WhisperFeatureExtractor(chunk_length=WINDOW_SECONDS), tokenizer):
        part.save_pretrained(directory)
    return directory


@pytest.fixture
def model(model_directory):
    return load_whisper(str(model_directory), 1, "en")


@pytest.fixture(scope="module")
def utterances(tmp_path_factory):
    return list(generate_corpus(tmp_path_factory.mktemp("voices"), 2, 2, 0).utterances)


def generate_noise(seconds):
    length = int(seconds * SAMPLE_RATE)
    return 0.1 * torch.randn(length, generator=torch.Generator().manual_seed(length))


def build_recording(model, waveform, text):
    states = model.compute_frozen_states(waveform)
    return Recording("speaker", text, states, len(waveform) / SAMPLE_RATE, frozen_states=states)


@pytest.mark.parametrize("frozen_layer_count", [0, 1, 2])
@torch.no_grad()
def test_a_full_window_gives_the_loss_and_transcript_of_transformers(model_directory, frozen_layer_count):
    model, waveform = load_whisper(str(model_directory), frozen_layer_count, "en"), generate_noise(WINDOW_SECONDS)
    (result,) = TASK.recognize(model, Speech([build_recording(model, waveform, "a cab")]))
    processor = hf.WhisperProcessor.from_pretrained(model_directory)
    features = processor(waveform.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features

    def predict_next(tokens):
        return model.network(features, decoder_input_ids=torch.tensor([PROMPT + tokens])).logits[0, -1].log_softmax(0)

    labels = [26, 0, 26, 2, 0, 1, END]
    losses = [-predict_next(labels[:index])[label].item() for index, label in enumerate(labels)]
    assert result.loss == pytest.approx(sum(losses) / len(labels), rel=2e-3)
    tokens, total = [], 0
    while END not in tokens and len(tokens) < EXTRA_TOKENS + 50 * WINDOW_SECONDS // STEPS_PER_TOKEN:
        score, token = predict_next(tokens).max(0)
        tokens, total = [*tokens, int(token)], total + score.item()
    assert result.answer.text == normalize_text(processor.decode(tokens, skip_special_tokens=True)) != ""
    assert result.answer.confidence == pytest.approx(math.exp(total / len(tokens)), rel=1e-2)


def test_results_are_independent_of_the_batch(model):
    texts = {2: "a long text", 0: "", 0.5: "ab", 1.3: "b c"}
    speech = Speech([build_recording(model, generate_noise(seconds), text) for seconds, text in texts.items()])
    results = TASK.recognize(model, speech)
    for index, together in enumerate(results):
        (alone,) = TASK.recognize(model, speech[torch.tensor([index])])
        assert together.answer.text == alone.answer.text
        assert (together.answer.confidence, together.loss) == pytest.approx(
            (alone.answer.confidence, alone.loss), rel=1e-3
        )
    losses = TASK.compute_per_example_loss(model, speech).tolist()
    assert losses == pytest.approx([result.loss for result in results], rel=1e-4)


def test_silence_at_the_ends_is_trimmed(model):
    silence = torch.zeros(SAMPLE_RATE)
    assert 50 <= len(model.compute_frozen_states(torch.cat([silence, generate_noise(1), silence]))) < 70


def test_frozen_states_are_cached_by_audio_and_model(model, model_directory, utterances, tmp_path, monkeypatch):
    speech = load_speech(utterances, tmp_path)
    expected = build_state_loader(model, tmp_path)(speech).recordings
    copy = tmp_path / "copy.wav"
    copy.write_bytes(utterances[1].path.read_bytes())
    moved = load_speech([Utterance("copy", "other", "other text", copy)], tmp_path)
    monkeypatch.setattr(WhisperRecognizer, "compute_frozen_states", lambda *_: torch.zeros(1))
    assert build_state_loader(model, tmp_path)(moved).recordings[0].frozen_states.equal(expected[1].frozen_states)
    deeper = load_whisper(str(model_directory), 2, "en")
    assert build_state_loader(deeper, tmp_path)(moved).recordings[0].frozen_states.equal(torch.zeros(1))


@pytest.mark.parametrize("federation", ["fl.rounds=2 fl.lr=0.01", "fl=fedadam fl.rounds=4 fl.server_lr=0.01"])
def test_the_saved_target_is_fine_tuned_and_transcribes_as_in_the_audit(
    model_directory, utterances, tmp_path, federation
):
    overrides = (
        f"attack=speaker_audit model=whisper_tiny model.name={model_directory} model.frozen_layers=1 model.save=true "
        f"dataset=synthetic_speech dataset.speakers=12 dataset.recordings=3 fl.clients=4 logger=none {federation}"
    )
    run_job(compose(overrides.split()), tmp_path / "run")
    assert sorted(path.name for path in (tmp_path / "run/models").iterdir()) == ["shadow-1", "shadow-2", "target"]
    target = tmp_path / "run/models/target"
    before, after = (load_file(directory / "model.safetensors") for directory in (model_directory, target))
    changed = {name.removeprefix("model.") for name in before if not before[name].equal(after[name])}
    assert {"encoder.layers.1.fc1.weight", "decoder.layers.0.fc1.weight"} <= changed
    assert not any(name.startswith(("encoder.conv", "encoder.layers.0", "decoder.embed")) for name in changed)

    reloaded = load_whisper(str(target), 1, "en")
    expected = TASK.recognize(reloaded, build_state_loader(reloaded, tmp_path)(load_speech(utterances, tmp_path)))
    answers = open_recogniser(str(target), torch.device("cpu"), tmp_path)(utterances)
    assert [normalize_text(answer.text) for answer in answers] == [result.answer.text for result in expected]
    assert [answer.confidence for answer in answers] == pytest.approx(
        [result.answer.confidence for result in expected], rel=1e-3
    )
    with (tmp_path / "run/speakers.csv").open() as file:
        assert [row["member"] for row in csv.DictReader(file)].count("yes") == 4


def test_unsuitable_settings_are_named(model_directory, tmp_path):
    hf.GPT2Config().save_pretrained(tmp_path)
    for directory, frozen_layer_count, language, message in [
        (model_directory, 3, "en", "frozen_layers=3 exceeds its 2"),
        (model_directory, 1, "xx", "language=xx"),
        (tmp_path, 1, "en", "model_type is gpt2"),
    ]:
        with pytest.raises(UserError, match=message):
            load_whisper(str(directory), frozen_layer_count, language)


def test_unsuitable_recordings_are_refused(model, utterances, tmp_path):
    recording, load_states = load_speech(utterances, tmp_path).recordings[0], build_state_loader(model, tmp_path)
    with pytest.raises(UserError, match="at most 3 s"):
        load_states(Speech([replace(recording, seconds=3.5)]))
    with pytest.raises(UserError, match="needs audio"):
        load_states(Speech([replace(recording, read_waveform=None)]))
    with pytest.raises(UserError, match="at most 448"):
        model(load_states(Speech([replace(recording, text="a" * 448)])).recordings)
    with pytest.raises(UserError, match="target too"):
        model([recording])
