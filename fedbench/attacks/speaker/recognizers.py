"""Training shadow recognizers on the public speakers, and transcribing with a cache."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedbench._internal.cache import compute_fingerprint, load_or_compute
from fedbench._internal.user_code import is_built_in
from fedbench.attacks.base import Knowledge
from fedbench.attacks.shadow import build_shadow_scenario, sample_paired_members, train_shadow
from fedbench.federation.training_cache import describe_model_builder
from fedbench.tasks.speech import RecognitionResult, Speech, Transcription
from fedbench.tasks.transcripts import Answer

MIN_NON_MEMBERS = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShadowRecognizer:
    """A trained shadow `model`, its `members`, its `results` on the audit's recordings and its metrics' `history`."""

    model: nn.Module
    members: list[str]
    results: list[RecognitionResult]
    history: list[dict[str, float]]


@dataclass(frozen=True)
class ShadowSplit:
    """A split of the public speakers into `non_members` of every shadow, and each shadow's `members`."""

    non_members: list[str]
    members: list[list[str]]


def split_public_speakers(knowledge: Knowledge[Speech], shadow_count: int) -> ShadowSplit:
    """Split the speakers among `shadow_count` shadows. Paired shadows are disjoint, and each other's reference."""
    speakers = knowledge.streams.numpy("outsiders").permutation(list(knowledge.public.group_by_speaker())).tolist()
    min_non_members = max(MIN_NON_MEMBERS, len(speakers) // 5)
    pool_size = 2 * min(knowledge.recipe.clients, (len(speakers) - min_non_members) // 2)
    members = sample_paired_members(speakers[:pool_size], shadow_count, knowledge.streams)
    return ShadowSplit(speakers[pool_size:], members)


def train_shadow_recognizers(
    knowledge: Knowledge[Speech],
    shadow_count: int,
    speech: Speech,
    *,
    architecture: Callable[[tuple[int, ...], int], nn.Module] | None = None,
    use_defenses: bool = True,
) -> list[ShadowRecognizer]:
    """Train shadow recognizers on the split that `split_public_speakers` returns.

    Args:
        knowledge: What the auditor knows about the target.
        shadow_count: The number of shadows.
        speech: The recordings for each shadow to transcribe.
        architecture: A `model` option to use instead of the target's.
        use_defenses: Whether to train under the target's defenses.
    """
    split, shadows = split_public_speakers(knowledge, shadow_count), []
    for index, members in enumerate(split.members):
        scenario = build_shadow_scenario(
            knowledge,
            knowledge.public.select_speakers(members).partition_by_speaker(),
            index=index,
            test=knowledge.public.select_speakers(split.non_members),
            use_defenses=use_defenses,
            build_model=partial(architecture, knowledge.shape, knowledge.classes) if architecture else None,
        )
        label = f"shadow {index + 1} of {shadow_count}"
        log.info("Training %s on %d speakers", label, len(members))
        checkpoint_name = f"shadow-{index}-{compute_fingerprint([members, architecture, scenario.defenses])[:10]}"
        trained = train_shadow(knowledge, scenario, label, checkpoint_name=checkpoint_name)
        results = recognize_cached(knowledge, trained.model, speech)
        shadows.append(ShadowRecognizer(trained.model, members, results, trained.history))
    return shadows


def recognize_cached(knowledge: Knowledge[Speech], model: nn.Module, speech: Speech) -> list[RecognitionResult]:
    """Return the output of `model` for each recording in `speech`, through the cache of `knowledge`."""
    task = knowledge.task
    assert isinstance(task, Transcription)
    if not (is_built_in(task) and is_built_in(model) and describe_model_builder(knowledge.build_model)):
        return task.recognize(model, speech)  # no cache key can cover user code

    def compute_entry() -> dict[str, Tensor]:
        results = task.recognize(model, speech)
        texts = "\n".join(result.answer.text for result in results)
        return {
            "texts": torch.tensor(list(texts.encode()), dtype=torch.uint8),
            "scores": torch.tensor([(result.answer.confidence, result.loss) for result in results]),
        }

    key = [task, repr(model), list(model.state_dict().values()), speech, knowledge.fabric.device.type]
    entry = load_or_compute(knowledge.cache / "speech" / "transcripts", key, compute_entry)
    texts = bytes(entry["texts"].tolist()).decode().split("\n")
    return [
        RecognitionResult(Answer(text, confidence), loss)
        for text, (confidence, loss) in zip(texts, entry["scores"].tolist(), strict=True)
    ]
