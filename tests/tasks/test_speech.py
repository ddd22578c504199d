import pytest
import torch

from fedbench.tasks.speech import Recording, Speech, Transcription, compute_error_rates
from fedbench.tasks.transcripts import Answer, normalize_text
from tests.helpers import build_test_experiment

TASK = Transcription(" ab")


def build_speech(*frames):
    generator = torch.Generator().manual_seed(0)
    return Speech([Recording("s", "ab", torch.randn(count, 40, generator=generator), 1.0) for count in frames])


@pytest.mark.parametrize("name", ["conv_ctc", "lstm_ctc", "gru_ctc"])
def test_batched_recognition_matches_single_recordings(name):
    torch.manual_seed(0)
    model, speech = (
        build_test_experiment(f"attack=speaker_audit model={name} model.width=16").model((40,), 4),
        build_speech(50, 1, 13, 32),
    )
    for index, together in enumerate(TASK.recognize(model, speech)):
        (alone,) = TASK.recognize(model, speech[torch.tensor([index])])
        assert together.answer.text == alone.answer.text
        assert (together.answer.confidence, together.loss) == pytest.approx(
            (alone.answer.confidence, alone.loss), rel=1e-4
        )


def test_an_epoch_holds_every_recording_once():
    batches = list(TASK.batches(build_speech(*range(1, 48)), torch.randperm(47), 4))
    assert sorted(torch.cat([batch.frame_counts for batch in batches]).tolist()) == list(range(1, 48))
    assert max(len(batch.frame_counts) for batch in batches) == 4


def test_error_rates_pool_the_recordings_of_each_speaker():
    transcripts = [("ann", "a cat"), ("bob", ""), ("ann", "dog")]
    speech = Speech([Recording(speaker, text, torch.zeros(1, 1), 1.0) for speaker, text in transcripts])
    rates = compute_error_rates(speech, [Answer("a hat"), Answer(""), Answer("")])
    assert rates["wer"].tolist() == pytest.approx([2 / 3, 0])
    assert rates["cer"].tolist() == pytest.approx([4 / 8, 0])


def test_normalization_removes_case_and_punctuation():
    assert normalize_text(" It\N{RIGHT SINGLE QUOTATION MARK}s 'WELL-known', Zoë! ") == "it's well known zoë"
