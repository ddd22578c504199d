"""FedAvg in fedbench, a round a repetition."""

from bench.federations import build_federation, flatten_weights
from bench.flops import count_flops
from bench.protocol import iter_repetitions, load_workload, save_outputs


def main() -> None:
    work = load_workload()
    federation, _ = build_federation([*work["overrides"], f"hardware.threads={work['threads']}"], work["device"])
    weights = [flatten_weights(federation)]
    for repetition in iter_repetitions():
        federation.run_round()
        if not repetition:
            weights.append(flatten_weights(federation))
    weights.append(flatten_weights(federation))
    accuracy = federation.scenario.task.evaluate(federation.model, federation.test)["accuracy"].float().mean().item()
    save_outputs(weights=weights, accuracy=accuracy, operations=count_flops(federation.run_round))


if __name__ == "__main__":
    main()
