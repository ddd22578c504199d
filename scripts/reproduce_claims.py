"""The papers' published results, and the runs that are compared with them. reproduce.md.jinja cites each source."""

from dataclasses import dataclass
from math import log10

SEED = 701  # no setting was tuned on this seed or the next two


@dataclass(frozen=True)
class Claim:
    """One result of a paper, and how fedbench measures it.

    Attributes:
        setting: The label of the table row.
        metric: The name of the metric.
        methods: The overrides that select the published method, and those that select fedbench's own.
        scenario: The overrides that both methods share.
        published: The paper's value. Without one, a method must beat its control.
        lower_is_better: The direction of the metric.
        seeds: Several only for a rate to which each run contributes one independent sample.
    """

    setting: str
    metric: str
    methods: tuple[str, str]
    scenario: str = ""
    published: float | None = None
    lower_is_better: bool = False
    seeds: tuple[int, ...] = (SEED,)

    def list_commands(self, method: str) -> list[str]:
        """Return the overrides of one run per seed for `method`, an item of `methods`."""
        return [" ".join(f"{method} {self.scenario} seed={seed}".split()) for seed in self.seeds]


MGAN_AI = [
    Claim("Rotated digits", metric, ("attack=mgan_ai_paper", "attack=mgan_ai"), seeds=(SEED, SEED + 1, SEED + 2))
    for metric in ("trait_rate", "victim_exposed")
]

GGL_TABLE_3 = {  # the row of GGL on CelebA: PSNR and LPIPS
    "noise": ("Noise, sigma 0.1", 11.0766, 0.1906),
    "clip defense.clip.per_layer=false": ("Clipping, S = 4", 11.1902, 0.1670),
    "sparsify": ("Sparsification, 90%", 11.1466, 0.1620),
    "soteria": ("Soteria, 80%", 10.1434, 0.2561),
}
PSNR_OFFSET = 20 * log10(2)  # the paper's PSNR assumes a peak of 1 for images in [-1, 1]
INVERTERS, FACES = ("attack=ggl", "attack=inversion"), "dataset=celeba model=resnet18_cifar fl.clients=8"
GGL = [
    Claim(setting, "psnr", INVERTERS, f"{FACES} defense={defense}", psnr + PSNR_OFFSET)
    for defense, (setting, psnr, _) in GGL_TABLE_3.items()
] + [
    Claim(setting, "lpips", INVERTERS, f"{FACES} defense={defense}", lpips, lower_is_better=True)
    for defense, (setting, _, lpips) in GGL_TABLE_3.items()
]

AUDIO_AUDITOR = [
    Claim(
        "Eight trained recordings",
        "audit_accuracy",
        ("attack=audio_auditor", "attack=speaker_audit"),
        "model=whisper_tiny attack.queries=8 attack.recordings=trained",
        published=0.90,
    ),
    Claim(
        "Eight unseen recordings",
        "audit_accuracy",
        ("attack=audio_auditor_2021", "attack=speaker_audit attack.confidence=false"),
        "model=whisper_tiny attack.queries=8 attack.recordings=unseen",
        published=0.80,
    ),
]

FILTERS = ("defense=protegofed", "defense=poison_filter")
FOUR_TARGET_RECALL, FOUR_TARGET_F1 = 0.6200, 0.3806  # Table XI, which gives no precision
FOUR_TARGET_PRECISION = 1 / (2 / FOUR_TARGET_F1 - 1 / FOUR_TARGET_RECALL)
FOUR_TARGETS = {"poison_recall": FOUR_TARGET_RECALL, "poison_precision": FOUR_TARGET_PRECISION}
BACKDOORS = {  # each scenario, and its published values by metric
    "BadNets": ("attack=badnets", {"poison_recall": 1.00}),
    "BadNets, 25 clients": ("attack=badnets fl.clients=25 dataset.samples_per_client=200", {"poison_recall": 1.00}),
    "Style": ("attack=style", {"poison_recall": 0.92}),  # the lowest recall of any attack in Table III
    "Four targets, one URL": ("experiment=shared_url_backdoor", FOUR_TARGETS),
    "Four unrelated targets": ("attack=adaptive attack.wordings=4", FOUR_TARGETS),
}
PROTEGOFED = [
    Claim(setting, metric, FILTERS, f"{scenario} fl.rounds=0", value)
    for setting, (scenario, published) in BACKDOORS.items()
    for metric, value in published.items()
] + [
    Claim(setting, "clean_dropped", FILTERS, f"{scenario} fl.rounds=0", lower_is_better=True)
    for setting, (scenario, _) in BACKDOORS.items()
]

PAPERS = {"mGAN-AI": MGAN_AI, "GGL": GGL, "Audio Auditor": AUDIO_AUDITOR, "ProtegoFed": PROTEGOFED}
