from dataclasses import replace

import pytest
import torch

from fedbench.attacks.mgan_ai.linking.linkers import VotingLinker
from fedbench.attacks.mgan_ai.linking.siamese import SiameseNetwork
from fedbench.errors import UserError
from fedbench.evaluation.linking import compute_link_scores
from fedbench.federation.messages import Observation
from tests.helpers import TINY, TINY_GAN, TINY_LINKING, record_observations, set_up_simulation

ANONYMOUS = f"{TINY} attack=mgan_ai_anonymous {TINY_GAN} {TINY_LINKING}"


def test_linking_is_invariant_to_sender_ids_and_update_order():
    *_, observations = record_observations(ANONYMOUS)
    torch.manual_seed(0)
    orders = {observation.round: torch.randperm(4).tolist() for observation in observations}
    permuted = [
        Observation(
            observation.round,
            observation.weights,
            [replace(observation.updates[p], sender=7 * p) for p in orders[observation.round]],
        )
        for observation in observations
    ]
    findings = []
    for stream in (observations, permuted):
        _, federation, attack = set_up_simulation(ANONYMOUS)
        for observation in stream:
            attack.observe(observation)
        findings.append(attack.conclude(federation.model))
    plain, shuffled = findings
    assert attack.knowledge.victim is None
    for before, after in zip(
        [*plain.methods.values(), plain.control], [*shuffled.methods.values(), shuffled.control], strict=True
    ):
        assert after == {round: [before[round][p] for p in order] for round, order in orders.items()}
    assert plain.reconstruct(2).samples.equal(shuffled.reconstruct(2).samples)


@pytest.mark.parametrize("participation", ["", "fl.clients_per_round=3"])
def test_joint_linker_separates_clients_with_the_same_classes(participation):
    _, federation, attack = set_up_simulation(
        "experiment=linking_same_classes dataset.samples_per_client=30 fl.clients=8 fl.rounds=10 "
        f"attack.linking.every=1 attack.linking.methods=[joint] {participation}"
    )
    links = attack.conclude(federation.train().model)
    assert compute_link_scores(links.methods["joint"], federation.senders) == {
        "link_accuracy": 1,
        "link_precision": 1,
    }
    assert compute_link_scores(links.control, federation.senders)["link_accuracy"] < 0.75


def test_majority_vote_overrides_the_nearest_neighbor():
    def build_unit_vectors(*angles):
        return [torch.tensor([angle, angle - torch.pi / 2]).cos() for angle in angles]

    linker = VotingLinker(lambda descriptor: descriptor, 3)
    linker.queues = [build_unit_vectors(0.0, 2.0, 2.1), build_unit_vectors(0.3, 0.4, 2.5)]
    assert linker.link_updates(build_unit_vectors(0.1)) == [1]
    assert len(linker.queues[1]) == 3


def test_siamese_network_learns_verification():
    torch.manual_seed(0)
    network, prototypes = SiameseNetwork((1, 12, 12), 3, 0.01, None), torch.rand(3, 1, 1, 12, 12)
    optimizer = network.configure_optimizers()
    left, right = torch.tensor([0, 1, 2, 0, 1, 2]), torch.tensor([0, 1, 2, 1, 2, 0])
    for _ in range(40):
        optimizer.zero_grad()
        loss = network.training_step(
            prototypes[left] + 0.1 * torch.randn(6, 2, 1, 12, 12),
            prototypes[right].expand(6, 2, 1, 12, 12),
            left,
            right,
        )
        loss.backward()
        optimizer.step()
    assert loss < 0.5


def test_passive_attack_on_anonymous_updates_suggests_the_anonymous_attack():
    with pytest.raises(UserError, match="attack=mgan_ai_anonymous"):
        set_up_simulation(TINY, "fl.anonymous=true")
