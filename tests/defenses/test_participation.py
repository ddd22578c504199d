from fedbench.defenses.settings import DynamicParticipation
from tests.helpers import RecordingAdversary, build_toy_federation


def list_victim_rounds(**settings):
    recorder = RecordingAdversary()
    build_toy_federation(adversary=recorder, rounds=30, defenses=[DynamicParticipation(**settings)]).train()
    assert min(len(observation.updates) for observation in recorder.observations) == 3
    return [observation.round for observation in recorder.observations if observation.updates[0].sender == 0]


def test_victim_participates_only_while_enrolled_and_with_the_given_probability():
    assert list_victim_rounds(probability=1, joins_after=2, leaves_after=5) == [2, 3, 4]
    assert 3 < len(list_victim_rounds(probability=0.3, joins_after=0, leaves_after=None)) < 18
