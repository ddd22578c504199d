import numpy as np
import pytest
import torch

from fedbench.defenses.aggregators import secure_aggregation
from fedbench.defenses.aggregators.confidential import encode_update
from fedbench.defenses.aggregators.homomorphic import CiphertextAccumulator, EncryptedAggregator
from fedbench.defenses.aggregators.secure_aggregation import FRACTION_BITS, MaskingClient
from fedbench.defenses.settings import Enclave, Homomorphic, SecureAggregation
from fedbench.errors import UserError
from fedbench.federation.aggregation import compute_weighted_mean
from fedbench.federation.messages import Update
from tests.helpers import RecordingAdversary, assert_same_weights, build_toy_federation

for_all_defenses = pytest.mark.parametrize("defense", [SecureAggregation, Homomorphic, Enclave])


def draw_update(sender, size, samples=5):
    return Update({"weight": torch.randn(size)}, {"count": torch.tensor(1000 + sender)}, samples, sender)


@for_all_defenses
@pytest.mark.parametrize("dropout", [0.0, 0.15])
def test_model_equals_fedavg_and_only_the_mean_is_observed(defense, dropout):
    options, recorder = {"sizes": range(3, 11), "rounds": 4, "batch_size": 4, "dropout": dropout}, RecordingAdversary()
    defended = build_toy_federation(**options, adversary=recorder, defenses=[defense(min_cohort=2)]).train()
    assert_same_weights(defended, build_toy_federation(**options).train(), atol=1e-5)
    assert [[update.sender for update in observation.updates] for observation in recorder.observations] == [[None]] * 4
    assert (min(observation.updates[0].contributors for observation in recorder.observations) < 8) == bool(dropout)


@for_all_defenses
def test_round_below_min_cohort_is_not_observed(defense):
    recorder = RecordingAdversary()
    build_toy_federation(adversary=recorder, defenses=[defense(min_cohort=3)], rounds=20, dropout=0.4).train()
    assert 0 < len(recorder.observations) < 20
    assert min(observation.updates[0].contributors for observation in recorder.observations) == 3


@for_all_defenses
def test_cohort_size_below_min_cohort_is_rejected(defense):
    with pytest.raises(UserError, match="min_cohort"):
        build_toy_federation(defenses=[defense(min_cohort=3)], clients_per_round=2)


def test_two_aggregators_are_rejected():
    with pytest.raises(UserError, match="Keep one"):
        build_toy_federation(defenses=[Enclave(min_cohort=2), SecureAggregation(min_cohort=2)])


@pytest.mark.parametrize("aggregator", [secure_aggregation.MaskedAggregator, EncryptedAggregator])
def test_aggregate_of_survivors_is_deterministic_and_equals_their_weighted_mean(aggregator):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for size in (1, 2046, 2047, 40_000):
        cohort = sorted(rng.choice(50, 6, replace=False).tolist())
        survivors = rng.choice(cohort, rng.integers(4, 7), replace=False).tolist()
        updates = [draw_update(sender, size, int(rng.integers(1, 6000))) for sender in survivors]
        first, second = (aggregator(cohort_size=6, min_cohort=2).aggregate(0, cohort, updates) for _ in range(2))
        expected = compute_weighted_mean(updates)
        torch.testing.assert_close(first.tensors(), expected.tensors(), atol=1e-6, rtol=1e-6)
        assert (first.samples, first.contributors) == (expected.samples, expected.contributors)
        assert first.delta["weight"].equal(second.delta["weight"])


@pytest.mark.parametrize("aggregator", [secure_aggregation.MaskedAggregator, EncryptedAggregator])
@pytest.mark.parametrize("value", [1e12, float("nan")])
def test_update_that_would_overflow_is_rejected(aggregator, value):
    huge = Update({"weight": torch.full([3000], value)}, {}, 5, 0)
    with pytest.raises(UserError, match="too large"):
        aggregator(cohort_size=6, min_cohort=2).aggregate(0, [0, 1], [huge])


def test_upload_stays_masked_if_server_falsely_declares_its_sender_dropped():
    clients = {index: MaskingClient(index) for index in range(3)}
    keys = {index: client.public_key for index, client in clients.items()}
    for client in clients.values():
        client.share_secrets(clients, 2)
    update = draw_update(0, 20_000)
    uploads = [client.mask_update(update, keys) for client in clients.values()]
    total = sum(uploads)
    secure_aggregation.remove_masks(total, keys, {index: clients[index].reveal_shares([1, 2]) for index in (1, 2)}, 2)
    plaintext = encode_update(update, FRACTION_BITS, np.inf)
    for vector in (uploads[0], total):
        assert abs(np.corrcoef(vector, plaintext)[0, 1]) < 0.05
    assert clients[1].reveal_shares([0, 1, 2]) == {}


def test_secret_is_recovered_only_at_the_threshold():
    secret = bytes(range(32))
    shares = secure_aggregation.split_secret(secret, [0, 3, 4, 9], 3)
    assert secure_aggregation.recover_secret({holder: shares[holder] for holder in (9, 0, 4)}) == secret
    with pytest.raises(OverflowError):
        secure_aggregation.recover_secret({holder: shares[holder] for holder in (0, 3)})


def test_server_cannot_decrypt():
    aggregator = EncryptedAggregator(cohort_size=6, min_cohort=2)
    server = CiphertextAccumulator(aggregator.public_context)
    server.add_ciphertexts(aggregator.encrypt_update(draw_update(0, 10), 2))
    assert not server.context.has_secret_key()
    with pytest.raises(ValueError, match="secret"):
        server.total[0].decrypt()
