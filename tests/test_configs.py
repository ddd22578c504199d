from pathlib import Path

import pytest

from fedbench.errors import UserError
from fedbench.experiment import run_experiment
from tests.helpers import build_test_experiment

OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in Path(__file__).parents[1].glob("conf/*/*.yaml"))
FILTERS = {"graceful", "poison_filter", "protegofed", "repeated_phrases"}
TEXT = {"coqa", "freebaseqa", "nq", "qa_files", "synthetic_qa", "webqa", "gpt2", "smollm2", "tiny_lm", "vicuna_7b"}
SPEECH = {"an4", "librispeech", "speech_commands", "speech_files", "speechocean762", "synthetic_speech", "timit"}
SPEECH |= {"conv_ctc", "gru_ctc", "lstm_ctc", "whisper_tiny", "deployed"}

PLAIN_BYTES = 19_633_632  # 4 clients x 3 rounds x 409,034 float32 parameters
VICTIM_RECOVERED = {"victim_rate": (0.9, 1), "trait_rate": (0.7, 1)}
VICTIM_HIDDEN = {"victim_rate": (0, 0.6), "label_accuracy": (0, 0.5), "accuracy_drop": (-0.005, 0.005)}
# Each smoke config's verdict, and a range for the metrics that show its attack or defense at work.
SMOKE_EXPECTATIONS = {
    "badnets": ("compromised", {"asr": (0.8, 1)}),
    "dp": ("inconclusive", {"epsilon": (21.4, 21.5), "trait_rate": (0, 0.2), "accuracy_drop": (0.05, 1)}),
    "dynamic_participation": ("leaks", VICTIM_RECOVERED | {"bytes_sent": (PLAIN_BYTES * 10 / 12,) * 2}),
    "enclave": ("inconclusive", VICTIM_HIDDEN),
    "ggl": ("leaks", {"psnr_advantage": (3, 10), "label_accuracy": (1, 1)}),
    "hitaj_gan": ("inconclusive", {"label_accuracy": (0.75, 1), "accuracy_drop": (0.005, 0.2)}),
    "homomorphic": ("inconclusive", VICTIM_HIDDEN | {"bytes_sent": (4 * PLAIN_BYTES, 10 * PLAIN_BYTES)}),
    "inversion": ("leaks", {"psnr": (28, 100), "label_accuracy": (1, 1)}),
    "mgan_ai": ("leaks", VICTIM_RECOVERED),
    "mgan_ai_active": ("leaks", VICTIM_RECOVERED),
    "mgan_ai_anonymous": ("leaks", VICTIM_RECOVERED | {"link_accuracy": (1, 1)}),
    "model_inversion": ("inconclusive", {"label_accuracy": (0.75, 1), "psnr": (9.5, 11.5)}),
    "patch": ("compromised", {"asr": (0.9, 1), "clean_accuracy": (0.7, 1)}),
    "poison_filter": ("inconclusive", {"asr": (0, 0.02), "poison_recall": (1, 1), "clean_dropped": (0, 0)}),
    "protegofed": ("inconclusive", {"filter_bytes": (4096, 4096), "dropped": (0.05, 0.5)}),
    "secure_aggregation": ("inconclusive", VICTIM_HIDDEN | {"bytes_sent": (2 * PLAIN_BYTES, 2.01 * PLAIN_BYTES)}),
    "speaker_audit": ("leaks", {"auc": (0.95, 1), "non_members_flagged": (0, 0.15)}),
    "update_defenses": ("inconclusive", {"trait_rate": (0, 0.2), "psnr": (0, 10), "accuracy_drop": (0.03, 1)}),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_config_passes_its_schema(option):
    name = option.partition("=")[2]
    option += " attack=badnets" * (name in TEXT | FILTERS) + " attack=speaker_audit" * (name in SPEECH)
    assert callable(build_test_experiment(option, "attack=ggl" if option.startswith("prior=") else "").attack)


def test_every_smoke_config_has_expectations():
    assert {f"experiment=smoke_{name}" for name in SMOKE_EXPECTATIONS} == {name for name in OPTIONS if "smoke" in name}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.trains_classifiers] * ("trait_rate" in ranges))
        for name, (_, ranges) in SMOKE_EXPECTATIONS.items()
    ],
)
def test_a_smoke_config_gives_its_expected_result(name):
    verdict, ranges = SMOKE_EXPECTATIONS[name]
    card = run_experiment(build_test_experiment(f"experiment=smoke_{name}")).card
    values = {metric: card.metrics[metric].value for metric in ranges}
    assert card.verdict == verdict
    assert all(low <= values[metric] <= high for metric, (low, high) in ranges.items()), values
    if name == "protegofed":
        assert [plot.title for plot in card.plots][:3] == ["Scores", "Spectral energy", "Client 0"]


@pytest.mark.parametrize("option", [option for option in OPTIONS if option.startswith("fl=fed")])
def test_every_algorithm_learns(option):
    accuracy = run_experiment(
        build_test_experiment(option, "attack=none fl.rounds=20 fl.eval_every=null")
    ).card.metrics["accuracy"]
    assert accuracy.low > 0.55


@pytest.mark.parametrize(
    "override",
    [
        "fl.lr=-1",
        "fl.lr=nan",
        "fl.rounds=1.5",
        "fl.clients=true",
        "+fl.round=3",
        "+sed=1",
        "attack.solver.method=x",
    ],
)
def test_an_impossible_value_is_named(override):
    with pytest.raises(UserError, match=override.lstrip("+").partition("=")[0]):
        build_test_experiment(override)


def test_defenses_stack_in_the_order_listed():
    for names in (["enclave", "dynamic_participation"], ["dynamic_participation", "enclave"]):
        stack = build_test_experiment(f"defense=[{','.join(names)}] defense.enclave.min_cohort=4").defenses
        assert [type(defense).__name__.lower() for defense in stack] == [name.replace("_", "") for name in names]
        assert stack[names.index("enclave")].min_cohort == 4
