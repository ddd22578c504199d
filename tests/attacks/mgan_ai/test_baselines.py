import torch

from fedbench.tasks.classification import predict_logits
from tests.helpers import TINY, set_up_simulation


def test_model_inversion_reaches_high_confidence_in_the_victims_classes():
    population, federation, attack = set_up_simulation(
        TINY, "attack=model_inversion attack.samples=20 attack.steps=1000 fl=fedsgd fl.rounds=10"
    )
    findings = attack.conclude(federation.train().model)
    confidence, classes = predict_logits(federation.model, findings.samples).softmax(1).max(1)
    assert confidence.min() > 0.98
    assert set(classes.tolist()) == set(population.clients[0].labels.tolist())


def test_hitaj_controls_the_last_client_and_labels_fakes_with_the_spare_class():
    population, federation, attack = set_up_simulation(TINY, "attack=hitaj_gan attack.steps=40")
    federation.train()
    assert attack.controls == {3}
    clean = population.clients[3]
    trained_on = attack.local_data(3, 3, federation.server.get_weights(), clean)
    assert trained_on.labels.tolist() == clean.labels.tolist() + [10] * 6
    predictions = predict_logits(federation.model, trained_on.images[len(clean) :]).argmax(1)
    assert torch.isin(predictions, attack.class_shares.nonzero()).all()
