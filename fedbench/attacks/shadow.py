"""Shadow federations: an attacker's simulation of the target federation on its own data, for any task."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedbench._internal.random_streams import Streams
from fedbench.attacks.base import Knowledge
from fedbench.federation.hooks import Adversary
from fedbench.federation.rounds import Federation
from fedbench.federation.scenario import Scenario
from fedbench.federation.training_cache import train_once
from fedbench.tasks.base import Examples

SHARDS_PER_CLIENT = 3
# The `training_overrides` under which every client sends an identified update in every round.
FULL_PARTICIPATION = {"clients_per_round": None, "dropout": 0.0, "anonymous": False}


def partition_into_shards[E: Examples](data: E, labels: Tensor, client_count: int) -> list[E]:
    """Sort `data` by `labels` and give each client random shards, so that the clients' classes partly overlap."""
    shards = labels.argsort(stable=True).tensor_split(min(client_count * SHARDS_PER_CLIENT, len(data)))
    assignments = torch.randperm(len(shards)).tensor_split(min(client_count, len(shards)))
    return [data[torch.cat([shards[index] for index in indices])] for indices in assignments]


def sample_paired_members[T](candidates: Sequence[T], shadow_count: int, streams: Streams) -> list[list[T]]:
    """Return each shadow's members. Shadows 2i and 2i + 1 get complementary halves of `candidates`.

    The result for a larger `shadow_count` starts with the result for a smaller one, so cached shadows are reused.
    """
    members, middle = [], len(candidates) // 2
    for pair_index in range((shadow_count + 1) // 2):
        shuffled = [candidates[index] for index in streams.numpy("pair", pair_index).permutation(len(candidates))]
        members += [shuffled[:middle], shuffled[middle:]]
    return members[:shadow_count]


def build_shadow_scenario(
    knowledge: Knowledge,
    clients: Sequence[Examples],
    *,
    index: int | None = None,
    test: Examples | None = None,
    use_defenses: bool = False,
    build_model: Callable[[], nn.Module] | None = None,
    training_overrides: dict[str, Any] | None = None,
) -> Scenario:
    """Return a scenario with the target's task and training config, on the attacker's data.

    Args:
        knowledge: What the attacker knows about the target.
        clients: Each shadow client's data.
        index: The shadow's index, if there are several. It selects the random streams.
        test: The data to evaluate on during training.
        use_defenses: Whether to apply `knowledge.defenses`.
        build_model: The architecture, if it differs from the target's.
        training_overrides: The fields of the training config that differ from the target's.
    """
    return Scenario(
        clients=clients,
        build_model=build_model or knowledge.build_model,
        task=knowledge.task,
        recipe=knowledge.recipe.with_client_count(len(clients)).model_copy(update=training_overrides),
        streams=knowledge.streams.child("shadow") if index is None else knowledge.streams.child("shadow", index),
        test=test,
        defenses=knowledge.defenses if use_defenses else (),
    )


def train_shadow(
    knowledge: Knowledge,
    scenario: Scenario,
    label: str,
    *,
    adversary: Adversary | None = None,
    checkpoint_name: str | None = None,
) -> Federation:
    """Train a shadow federation, or restore it from the attack's cache.

    Args:
        knowledge: Provides the device, the cache and the checkpoints.
        scenario: The result of `build_shadow_scenario`.
        label: The name in the progress bar and the log.
        adversary: Observes or takes part in the training, which then cannot be cached.
        checkpoint_name: The job checkpoint from which an uncacheable shadow resumes. It must be unique in the job.
    """
    checkpoint = knowledge.checkpoints.of(checkpoint_name, knowledge.fabric.device) if checkpoint_name else None
    federation = Federation(scenario, knowledge.fabric, adversary)
    return train_once(federation, knowledge.cache, label, job_checkpoint=checkpoint)
