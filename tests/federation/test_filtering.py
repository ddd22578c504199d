import torch

from fedbench.federation.hooks import Defense, Selection
from tests.helpers import assert_same_weights, build_toy_federation, round_trip_state


class DropsFirst(Defense):
    """Drops the first `counts[round]` examples that it receives."""

    def __init__(self, counts):
        self.counts, self.input_sizes = counts, []

    def filters_again(self, round):
        return round in self.counts

    def filter_data(self, round, clients, model):
        self.input_sizes.append(len(clients[0]))
        if round not in self.counts:
            return None
        indices = [torch.arange(len(data)) for data in clients]
        return Selection([index >= self.counts[round] for index in indices], [-index for index in indices], 10)


def build_federation(*schedules, rounds=3, **recipe):
    defenses = [lambda _, counts=counts: DropsFirst(counts) for counts in schedules]
    return build_toy_federation([8, 6], rounds=rounds, defenses=defenses, **recipe)


def test_a_filter_receives_what_earlier_filters_keep_and_can_restore_what_it_dropped():
    federation, kept = build_federation({0: 2, 2: 1}, {0: 3}), []
    for _ in range(3):
        federation.run_round()
        kept.append(federation.screening.get_kept_masks()[0].nonzero().flatten().tolist())
    assert [defense.input_sizes for defense in federation.defenses] == [[8, 8], [6, 7]]
    assert kept == [[5, 6, 7], [5, 6, 7], [1, 5, 6, 7]]
    assert federation.clients[0].images.equal(federation.scenario.clients[0].images[[1, 5, 6, 7]])
    assert federation.screening.selections[1].scores[0][2:].tolist() == [0, -1, -2, -3, -4, -5]
    assert federation.screening.bytes_sent == 30


def test_examples_are_filtered_on_arrival_and_ground_truth_is_per_round():
    federation = build_federation({0: 1, 1: 2}, arrival_rounds=2).train()
    assert federation.defenses[0].input_sizes == [4, 8]
    assert [len(federation.trained_on(round, 0)) for round in range(3)] == [3, 6, 6]
    assert [len(build_federation(arrival_rounds=3).train().trained_on(round, 1)) for round in range(3)] == [2, 4, 6]


def test_filters_run_without_any_round():
    assert [len(data) for data in build_federation({0: 2}, rounds=0).train().clients] == [6, 4]


def test_a_resumed_federation_restores_the_selections():
    uninterrupted, first, second = (build_federation({0: 2}) for _ in range(3))
    first.run_round()
    second.load_state_dict(round_trip_state(first.state_dict()))
    assert [len(data) for data in second.clients] == [6, 4]
    assert_same_weights(second.train(), uninterrupted.train())
