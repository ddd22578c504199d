import pytest

from fedbench.errors import UserError
from fedbench.tasks.transcripts import Answer


@pytest.fixture
def open_expression(tmp_path, open_spec):
    def open_function(expression):
        (tmp_path / "mine.py").write_text(
            f"import numpy as np\ndef transcribe(waveform, rate):\n    return {expression}\n"
        )
        return open_spec(f"{tmp_path}/mine.py:transcribe")

    return open_function


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        (
            "f'{type(waveform).__name__} {waveform.dtype} {waveform.shape} {rate}'",
            Answer("ndarray float32 (16000,) 16000"),
        ),
        ("''", Answer("")),
        ("'hi', np.float32(0.5)", Answer("hi", 0.5)),
        ("['hi', 1]", Answer("hi", 1)),
        ("'hi', None", Answer("hi")),
    ],
)
def test_function_receives_only_audio_and_returns_an_answer(open_expression, write_noise, expression, answer):
    assert open_expression(expression)([write_noise("a", 1, rate=8000)]) == [answer]


@pytest.mark.parametrize(
    "expression", ["None", "b'hi'", "{'text': 'hi'}", "'hi', 'you'", "'hi', 93", "'hi', np.nan", "'hi', True", "1 / 0"]
)
def test_invalid_result_error_names_the_function_and_recording(open_expression, write_noise, expression):
    with pytest.raises(UserError, match=r"mine\.py:transcribe.* first"):
        open_expression(expression)([write_noise("first", 0.1)])


def test_function_results_are_not_cached(open_expression, write_noise):
    recognizer, utterance = open_expression("str(np.random.default_rng().random())"), write_noise("a", 0.1)
    assert recognizer([utterance]) != recognizer([utterance])


@pytest.mark.parametrize(
    ("spec", "message"), [("mine.py", "file.py:function"), ("math:pi", "not a function"), ("math:gone", "be loaded")]
)
def test_invalid_spec_raises_on_opening(open_spec, spec, message):
    with pytest.raises(UserError, match=f"attack.target={spec} .*{message}"):
        open_spec(spec, setting="attack.target")
