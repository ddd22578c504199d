"""The quality of a language model's answers."""

from collections import Counter
from itertools import chain
from weakref import WeakKeyDictionary

import torch
from rapidfuzz.distance import LCSseq
from torch import nn

from fedbench._internal.cache import compute_fingerprint
from fedbench.data.population import Population
from fedbench.evaluation.metric import Metric, estimate_mean, estimate_rate_from_values, estimate_ratio
from fedbench.evaluation.metric_specs import ANSWER_METRICS
from fedbench.evaluation.quality import QualityEvaluator
from fedbench.tasks.instruction_tuning import InstructionTuning, Questions
from fedbench.tasks.transcripts import normalize_text

ARTICLES = frozenset({"a", "an", "the"})
BUILTIN_MODEL_MODULE = "fedbench.models.language.adapted"  # not imported, since importing it needs PEFT

_answer_cache: WeakKeyDictionary[nn.Module, dict[tuple[str, Questions], list[str]]] = WeakKeyDictionary()


def generate_answers(model: nn.Module, questions: Questions) -> list[str]:
    """Return the answers of `model` to `questions`, cached for the model's lifetime because generation is slow.

    Only the built-in model's are cached: no key covers what another class's `answer` depends on.
    """
    if type(model).__module__ != BUILTIN_MODEL_MODULE or "answer" in vars(model):
        return model.answer(questions)  # type: ignore[operator]
    cached, key = _answer_cache.setdefault(model, {}), (_fingerprint_model(model), questions)
    if key not in cached:
        cached[key] = model.answer(questions)  # type: ignore[operator]
    return list(cached[key])


def _fingerprint_model(model: nn.Module) -> str:
    """The state leaves out the frozen base, which is too large to hash, so its tensors count by address and version."""
    tensors = [(item.data_ptr(), item._version, item.dtype) for item in chain(model.parameters(), model.buffers())]
    adapter_states = [
        (getattr(module, "_disable_adapters", None), getattr(module, "scaling", None)) for module in model.modules()
    ]
    is_autocast = [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]
    settings = (repr(model), model.max_tokens, tensors, adapter_states, is_autocast)
    return compute_fingerprint([repr(settings), *(value.float() for value in model.state_dict().values())])


def is_correct(answer: str, references: tuple[str, ...]) -> bool:
    """Return whether `answer` contains all words of any of `references` in order, which is a ROUGE-L recall of 1."""
    words = _split_words(answer)
    return any(LCSseq.similarity(reference, words) == len(reference) for reference in map(_split_words, references))


def compute_word_f1(answer: str, references: tuple[str, ...]) -> float:
    """Return SQuAD's F1 of `answer` against the best of `references` or their concatenation, the training target."""
    counts, candidates = _count_words(answer), map(_count_words, (*references, " ".join(references)))
    return max(2 * (counts & reference).total() / (counts.total() + reference.total()) for reference in candidates)


def _split_words(text: str) -> list[str]:
    return normalize_text(text).split() or [text.strip()]  # an answer may be a single symbol


def _count_words(text: str) -> Counter[str]:
    words = _split_words(text)
    return Counter([word for word in words if word not in ARTICLES] or words)


def grade_answers(model: nn.Module, questions: Questions) -> tuple[list[float], list[float]]:
    """Return the correctness and the word-level F1 of the answer of `model` to each of `questions`."""
    pairs = [(answer, row.answers) for answer, row in zip(generate_answers(model, questions), questions, strict=True)]
    return [float(is_correct(*pair)) for pair in pairs], [compute_word_f1(*pair) for pair in pairs]


class AnswerEvaluator(QualityEvaluator):
    """Measures the answers of a language model."""

    task_type = InstructionTuning
    metrics = ANSWER_METRICS

    def evaluate_model(self, model: nn.Module, baseline: nn.Module | None, population: Population) -> dict[str, Metric]:
        def measure_model(model: nn.Module) -> tuple[list[float], list[float], list[float]]:
            correct, f1 = grade_answers(model, population.test)
            return correct, f1, population.task.evaluate(model, population.test)["answer_loss"].tolist()

        correct, f1, loss = measure_model(model)
        baseline_correct, baseline_f1, baseline_loss = ([], [], []) if baseline is None else measure_model(baseline)
        metrics = {
            "clean_accuracy": estimate_rate_from_values(correct, baseline_correct),
            "answer_f1": estimate_rate_from_values(f1, baseline_f1),
            "answer_loss": estimate_mean(loss, estimate_mean(baseline_loss).value),
        }
        if baseline is not None:
            drops = [before - after for before, after in zip(baseline_correct, correct, strict=True)]
            metrics |= {
                "answer_loss_ratio": estimate_ratio(loss, baseline_loss),
                "accuracy_drop": estimate_mean(drops, 0.0),
            }
        return metrics
