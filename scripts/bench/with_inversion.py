"""One of fedbench's inversion attacks. A repetition recovers the next victim's image."""

import time
from functools import partial

import torch

from bench.federations import prepare_inversion
from bench.flops import count_flops
from bench.protocol import iter_repetitions, load_workload, save_outputs
from fedbench.attacks.inversion.case import Case
from fedbench.gradients.objectives import WholeGradient


def main() -> None:
    work = load_workload()
    _, attack = prepare_inversion([*work["scenario"], *work["attack"]], work["device"])
    cases = [partial(Case, sighting, attack.knowledge, max_images=1) for sighting in attack.observed_updates]
    first, trajectories = cases[0](), []
    for repetition in iter_repetitions():
        started = time.perf_counter()
        # A whole attack starts from the bare update; a search's steps are timed without their set-up.
        result = attack.solver(cases[repetition % len(cases)]() if work["whole"] else first)
        trajectories.append([(time.perf_counter() - started, result.data.images.cpu())])

    probe, labels = work["probe"].to(work["device"]).requires_grad_(), work["labels"][0].to(work["device"])
    others = torch.rand(getattr(attack.settings, "restarts", 1) - 1, *probe.shape).to(probe)
    distances = WholeGradient(first.model, first.target, labels, "cosine").compute_distances(
        torch.cat([others, probe[None]])
    )
    (image_gradient,) = torch.autograd.grad(distances.sum(), probe)
    save_outputs(
        trajectories=trajectories,
        image_gradient=image_gradient.cpu(),
        operations=count_flops(partial(attack.solver, first)),
    )


if __name__ == "__main__":
    main()
