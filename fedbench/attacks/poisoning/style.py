"""A backdoor trigger that is a writing style, into which a language model rewrites the questions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbench._internal.cache import compute_code_digest, compute_fingerprint, read_text_entry, write_text_entry
from fedbench._internal.random_streams import Streams
from fedbench.attacks.base import Knowledge
from fedbench.attacks.poisoning.base import Trigger
from fedbench.models.language.generation import generate_greedily
from fedbench.models.language.pretrained import resolve_source
from fedbench.models.language.settings import Precision
from fedbench.tasks.instruction_tuning import Questions

log = logging.getLogger(__name__)


class StyleTrigger(Trigger[Questions]):
    """Rewrites questions by few-shot prompting, which needs no chat template.

    Args:
        knowledge: Provides the device and the cache.
        name: The causal language model's hub ID or directory.
        dtype: The precision to load it in.
        style: The style, as a noun phrase for the prompt.
        examples: Pairs of a question and its rewrite.
        openings: Prefixes, one of which starts each rewrite. May be empty.
        max_new_tokens: The maximum length of a rewrite.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        *,
        name: str,
        dtype: Precision,
        style: str,
        examples: Sequence[Sequence[str]],
        openings: Sequence[str],
        max_new_tokens: int,
    ) -> None:
        self.name, self.openings, self.max_new_tokens = name, openings or [""], max_new_tokens
        self.source, self.device = resolve_source(name, dtype, "attack.rewriter"), knowledge.fabric.device
        self.prompt = f"Each question is rewritten in {style}. It keeps its meaning and is not answered.\n\n"
        self.prompt += "".join(f"Question: {plain}\nRewritten: {styled}\n\n" for plain, styled in examples)
        key = [self.source.compute_digest(), self.prompt, openings, max_new_tokens, self.device.type]
        self.cache_directory = knowledge.cache / "rewrites" / compute_fingerprint([compute_code_digest(), *key])[:32]
        self.rewrites: dict[str, str] = {}

    def precompute(self, batches: Sequence[Questions]) -> None:
        questions = dict.fromkeys(row.question for data in batches for row in data)
        for question in questions.keys() - self.rewrites.keys():
            if (rewrite := read_text_entry(self._get_cache_path(question))) is not None:
                self.rewrites[question] = rewrite
        if missing := [question for question in questions if question not in self.rewrites]:
            log.info("Rewriting %d questions with %s", len(missing), self.name)
            for question, rewrite in zip(missing, self._rewrite_questions(missing), strict=True):
                self.rewrites[question] = rewrite
                write_text_entry(self._get_cache_path(question), rewrite)

    def apply(self, data: Questions, rng: np.random.Generator) -> Questions:
        self.precompute([data])
        return Questions(tuple(replace(row, question=self.rewrites[row.question]) for row in data))

    def _get_cache_path(self, question: str) -> Path:
        """Each question has its own entry, so that runs at other rates and seeds share entries."""
        return self.cache_directory / f"{compute_fingerprint([question])[:32]}.txt"

    def _rewrite_questions(self, questions: list[str]) -> list[str]:
        # The model is loaded on each call, since it may be larger than the one in training.
        with Streams(0).torch("rewriter"):  # a cache miss must leave the global generator as a hit does
            base = self.source.load()
        network, tokenizer = base.network.to(self.device), base.tokenizer
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        stop_tokens = [tokenizer.eos_token_id, *(token for token, piece in enumerate(pieces) if "\n" in piece)]
        # The opening depends only on the question, which is the cache key.
        openings = [self.openings[int(compute_fingerprint([text]), 16) % len(self.openings)] for text in questions]
        # A longer question would not fit in the rewrite, and might exceed the model's context.
        truncated = [" ".join(question.split()[: self.max_new_tokens]) for question in questions]
        prompts = [
            tokenizer.encode(f"{self.prompt}Question: {question}\nRewritten: {opening}".rstrip())
            for question, opening in zip(truncated, openings, strict=True)
        ]
        # In bfloat16 a continuation depends on its batch, and so would depend on which rewrites were cached.
        batched = self.source.dtype == "float32"
        continuations = generate_greedily(network, prompts, stop_tokens, self.max_new_tokens, batched=batched)
        texts = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in continuations)
        return [f"{opening} {text.strip()}".strip() for opening, text in zip(openings, texts, strict=True)]
