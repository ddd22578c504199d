import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbench.data.partitions import Partitioner
from fedbench.errors import UserError

METHODS = ["iid", "dirichlet", "classes", "same_classes", "natural"]
SEEDS = st.integers(0, 2**32 - 1)
QUICK = settings(derandomize=True, deadline=None, max_examples=25)


def partition_labels(method, labels, client_count, seed=0, alpha=1.0, classes_per_client=3):
    partitioner = Partitioner(method, alpha, classes_per_client)
    return partitioner.partition_labels(labels, client_count, np.random.default_rng(seed))


def assert_complete_partition(partition, sample_count, client_count):
    assert len(partition) == client_count
    assert min(map(len, partition)) > 0
    assert sorted(np.concatenate(partition)) == list(range(sample_count))


@st.composite
def draw_labels(draw, client_count, min_class_size):
    """Shuffled labels of at least `client_count` classes, whose indices need not be consecutive."""
    sizes = draw(
        st.dictionaries(st.integers(0, 99), st.integers(min_class_size, 30), min_size=client_count, max_size=12)
    )
    return np.random.default_rng(draw(SEEDS)).permutation(np.repeat(list(sizes), list(sizes.values())))


@pytest.mark.parametrize("method", METHODS)
@QUICK
@given(data=st.data(), client_count=st.integers(1, 8), seed=SEEDS, log_alpha=st.floats(-3, 3, allow_subnormal=False))
def test_partition_is_disjoint_non_empty_and_deterministic(method, data, client_count, seed, log_alpha):
    labels = data.draw(draw_labels(client_count, min_class_size=client_count))
    classes_per_client = data.draw(st.integers(1, len(set(labels))))
    arguments = method, labels, client_count, seed, 10**log_alpha, classes_per_client
    partition = [indices.tolist() for indices in partition_labels(*arguments)]
    assigned = [index for indices in partition for index in indices]
    assert len(partition) == client_count and all(partition)
    assert len(set(assigned)) == len(assigned)
    assert set(assigned) <= set(range(len(labels)))
    assert partition == [indices.tolist() for indices in partition_labels(*arguments)]
    if method in ("classes", "same_classes"):
        assert {len(set(labels[indices])) for indices in partition} == {classes_per_client}
    else:
        assert len(assigned) == len(labels)


@pytest.mark.parametrize("alpha", [1e-6, 0.01, 1.0, 10_000.0])
@QUICK
@given(labels=st.lists(st.integers(0, 3), min_size=20, max_size=20), seed=SEEDS)
def test_dirichlet_leaves_no_client_empty(alpha, labels, seed):
    assert_complete_partition(partition_labels("dirichlet", np.array(labels), 10, seed, alpha), 20, 10)


def test_small_alpha_concentrates_classes():
    labels = np.arange(5000) % 10

    def compute_purity(alpha):
        partition = partition_labels("dirichlet", labels, 10, alpha=alpha)
        return sum(np.bincount(labels[indices]).max() for indices in partition) / len(labels)

    assert compute_purity(0.01) > 0.5 > 0.15 > compute_purity(10_000)


@QUICK
@given(data=st.data(), client_count=st.integers(1, 7), seed=SEEDS)
def test_iid_is_balanced_and_natural_splits_no_class(data, client_count, seed):
    labels = data.draw(draw_labels(client_count, min_class_size=1))
    iid, natural = (partition_labels(method, labels, client_count, seed) for method in ("iid", "natural"))
    assert_complete_partition(iid, len(labels), client_count)
    assert_complete_partition(natural, len(labels), client_count)
    assert np.ptp([len(indices) for indices in iid]) <= 1
    assert sum(len(set(labels[indices])) for indices in natural) == len(set(labels))


@QUICK
@given(seed=SEEDS)
def test_classes_are_assigned_to_equally_many_clients(seed):
    labels = np.arange(600) % 10
    partition = partition_labels("classes", labels, 10, seed)
    assert_complete_partition(partition, 600, 10)
    client_classes = [np.unique(labels[indices]) for indices in partition]
    assert set(map(len, client_classes)) == {3}
    assert set(np.bincount(np.concatenate(client_classes))) == {3}


def test_same_classes_have_equal_labels_after_truncation():
    labels = np.random.default_rng(0).integers(10, size=900)
    partition = partition_labels("same_classes", labels, 5, seed=1)
    assert len({tuple(labels[indices[:20]]) for indices in partition}) == 1
    assert len(set(np.concatenate(partition))) == sum(map(len, partition))


@pytest.mark.parametrize("method", METHODS)
def test_too_few_samples_raise(method):
    with pytest.raises(UserError, match="cannot give each"):
        partition_labels(method, np.arange(5), 10, classes_per_client=2)
