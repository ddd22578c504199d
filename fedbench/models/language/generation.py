"""Greedy decoding of many prompts at once."""

import copy
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any

import torch

from fedbench._internal.progress import track_progress
from fedbench.models.language.packing import PACKABLE_MODEL_TYPES

MAX_BATCH_TOKENS = 8192  # of prompts and continuations, which bounds the attention cache


@torch.no_grad()
def generate_greedily(
    network: Any, prompts: Sequence[list[int]], stop_tokens: Collection[int], max_length: int, *, batched: bool = True
) -> list[list[int]]:
    """Return the greedy continuation of each prompt.

    Args:
        network: A causal language model from transformers.
        prompts: The tokens of each prompt.
        stop_tokens: The tokens that end a continuation. They are not part of it.
        max_length: The maximum length of a continuation.
        batched: Whether to batch prompts, which is faster but makes the rounding depend on the other prompts.
    """
    if network.config.model_type not in PACKABLE_MODEL_TYPES:
        tracked = track_progress(prompts, "generating")
        return [_generate_unbatched(network, prompt, stop_tokens, max_length) for prompt in tracked]
    if not batched:
        batches = ([prompt] for prompt in track_progress(prompts, "generating"))
        return [_generate_batch(network, None, batch, stop_tokens, max_length)[0] for batch in batches]
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    prefix = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    prefix_cache = None
    if prefix:
        tokens = torch.tensor([prefix], device=network.device)
        prefix_cache = network(tokens, use_cache=True, logits_to_keep=1).cache
    results: dict[int, list[int]] = {}
    for batch in track_progress(_group_by_length(prompts, max_length), "generating"):
        suffixes = [prompts[index][len(prefix) :] for index in batch]
        continuations = _generate_batch(network, copy.deepcopy(prefix_cache), suffixes, stop_tokens, max_length)
        results.update(zip(batch, continuations, strict=True))
    return [results[index] for index in range(len(prompts))]


def _group_by_length(prompts: Sequence[list[int]], max_length: int) -> list[list[int]]:
    batches: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        if not batches or (len(batches[-1]) + 1) * (len(prompts[index]) + max_length) > MAX_BATCH_TOKENS:
            batches.append([])
        batches[-1].append(index)
    return batches


def _generate_batch(
    network: Any, cache: Any, prompts: list[list[int]], stop_tokens: Collection[int], max_length: int
) -> list[list[int]]:
    """`cache` holds the prompts' common prefix. Unlike in transformers' loop, a finished row leaves the batch."""
    width, cached_length = max(map(len, prompts)), 0 if cache is None else cache.get_seq_length()
    if cache is not None:
        cache.batch_repeat_interleave(len(prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=network.device)
    mask = tokens.new_tensor(
        [[1] * cached_length + [0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    )
    active_rows, stop_tensor = torch.arange(len(prompts), device=tokens.device), tokens.new_tensor(list(stop_tokens))
    continuations: list[list[int]] = [[] for _ in prompts]
    for _ in range(max_length):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = network(
            tokens, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1
        )
        cache, next_tokens = output.cache, output.logits[:, -1].argmax(1)
        unfinished = torch.isin(next_tokens, stop_tensor, invert=True).nonzero().flatten()
        if not len(unfinished):
            break
        if len(unfinished) < len(active_rows):
            cache.batch_select_indices(unfinished)
        active_rows, tokens = active_rows[unfinished], next_tokens[unfinished, None]
        mask = torch.cat([mask[unfinished], torch.ones_like(tokens)], 1)
        for row, token in zip(active_rows.tolist(), tokens.flatten().tolist(), strict=True):
            continuations[row].append(token)
    return continuations


def _generate_unbatched(network: Any, prompt: list[int], stop_tokens: Collection[int], max_length: int) -> list[int]:
    tokens = torch.tensor([prompt], device=network.device)
    output = network.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=max_length,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=list(stop_tokens),
        pad_token_id=min(stop_tokens),
    )
    return [token for token in output[0, len(prompt) :].tolist() if token not in stop_tokens]
