"""The evaluation's caches never change a result."""

import torch
from torch import nn

from fedbench._internal.random_streams import Streams
from fedbench.evaluation import classifiers
from fedbench.evaluation.answers import generate_answers
from fedbench.evaluation.scorecard import GroundTruth
from tests.helpers import TINY, TINY_TEXT, set_up_simulation


def test_a_classifier_is_retrained_when_its_settings_change(tmp_path, monkeypatch):
    population = set_up_simulation(TINY, "attack=none")[0]

    def get_weights(cache_name, steps):
        monkeypatch.setattr(classifiers, "STEP_COUNT", steps)
        return classifiers.train_label_classifier(
            GroundTruth(population, {}, Streams(0), tmp_path / cache_name)
        ).state_dict()

    get_weights("warm", 4)
    torch.testing.assert_close(get_weights("warm", 5), get_weights("cold", 5), rtol=0, atol=0)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(get_weights("warm", 5), get_weights("other", 5), rtol=0, atol=0)


def test_cached_answers_depend_on_the_frozen_weights_and_the_settings():
    population, federation, _ = set_up_simulation(TINY_TEXT)
    model, questions = federation.model, population.test
    original = generate_answers(model, questions)
    generate_answers(model, questions).clear()
    assert generate_answers(model, questions) == original
    frozen = model.network.get_output_embeddings().weight
    with torch.no_grad():
        frozen.neg_()
        try:
            assert generate_answers(model, questions) == model.answer(questions) != original
        finally:
            frozen.neg_()  # other tests share the base
    model.max_answer_tokens = 1
    assert generate_answers(model, questions) == model.answer(questions) != original


def test_the_answers_of_a_plug_in_model_are_not_cached():
    class EchoModel(nn.Module):
        text = "first"

        def answer(self, questions):
            return [self.text]

    model = EchoModel()
    assert generate_answers(model, ()) == ["first"]
    model.text = "second"
    assert generate_answers(model, ()) == ["second"]
