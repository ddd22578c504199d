"""Rényi differential privacy accounting. No other module calls Opacus."""

from dataclasses import dataclass, field

from fedbench.federation.hooks import Guarantee

CLIENT_LEVEL = "all of one client's data"
REPLACE_ONE = "replaced by any other data"
ADD_OR_REMOVE_ONE = "the client added or removed"

EXTRA_RDP_ORDERS = [1.001, 1.01, 1.03, 64, 96, 128, 256, 512, 1024, 4096]  # for very small or very large noise


@dataclass(frozen=True)
class GaussianEvent:
    """Releases of a clipped value with Gaussian noise.

    Attributes:
        noise_multiplier: The noise's standard deviation divided by the clipping bound.
        count: The number of releases.
        sample_rate: The probability with which hidden Poisson sampling includes the privacy unit in a release.
    """

    noise_multiplier: float
    count: int
    sample_rate: float = 1.0


@dataclass
class PrivacyAccountant:
    """Composes the privacy events of one guarantee. A defense uses one instance for each unit and adversary.

    Attributes:
        delta: The delta at which epsilon is computed.
        adversary: Who observes the events.
        unit: The data that the guarantee protects.
        adjacency: How neighboring datasets differ. `REPLACE_ONE` doubles the sensitivity, because two clipped values
            can be twice the clipping bound apart. Any other value describes adding or removing the unit.
        events: The events recorded so far.
    """

    delta: float
    adversary: str
    unit: str = CLIENT_LEVEL
    adjacency: str = REPLACE_ONE
    events: list[GaussianEvent] = field(default_factory=list)

    def record_event(self, event: GaussianEvent) -> None:
        """Add `event` to the composition."""
        if self.adjacency == REPLACE_ONE and event.sample_rate != 1:
            raise ValueError(f"sample_rate={event.sample_rate} can be accounted only under add-or-remove adjacency.")
        self.events.append(event)

    def compute_epsilon(self) -> float:
        """Return the epsilon of all recorded events at `delta`."""
        from opacus.accountants import RDPAccountant

        accountant, sensitivity = RDPAccountant(), 2 if self.adjacency == REPLACE_ONE else 1
        for event in self.events:
            for _ in range(event.count):
                accountant.step(noise_multiplier=event.noise_multiplier / sensitivity, sample_rate=event.sample_rate)
        orders = sorted(RDPAccountant.DEFAULT_ALPHAS + EXTRA_RDP_ORDERS)
        return max(float(accountant.get_epsilon(self.delta, orders)), 0.0)

    def build_guarantee(self, basis: str) -> Guarantee:
        """Return the guarantee for the recorded events, which `basis` describes in a noun phrase."""
        return Guarantee(self.compute_epsilon(), self.delta, self.unit, self.adjacency, self.adversary, basis)

    def build_void_guarantee(self, reason: str) -> Guarantee:
        """Return a statement that no guarantee holds. `reason` is a clause that says why."""
        return Guarantee(None, self.delta, self.unit, self.adjacency, self.adversary, reason)
