"""What the failure of an attack can show. Only the strongest attack of its kind can exclude a leak."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedbench._internal.user_code import is_built_in
from fedbench.federation.hooks import Defense, UpdateMechanism

BUILTIN_DEFENSE_PACKAGE = "fedbench.defenses."


@dataclass(frozen=True)
class Scope:
    """An attack's own statement of what it tests, under one stack of defenses.

    Attributes:
        leak: The kind of leak for which it is the strongest attack, as a noun phrase. None for a baseline.
        limitation: Why its failure does not exclude a leak here, as a clause. None if its failure does.
    """

    leak: str | None = None
    limitation: str | None = None

    def __post_init__(self) -> None:
        if not (self.leak or self.limitation):
            raise ValueError("A Scope needs leak, limitation or both.")

    @property
    def can_exclude_leak(self) -> bool:
        """Whether the attack's failure can give `no_leak_found`."""
        return not self.limitation


UNDECLARED = Scope(limitation="the attack does not declare itself the strongest of its kind")


def declare_baseline(strongest_attack: str) -> Scope:
    """The scope of an attack that `strongest_attack`, an option's name, outperforms."""
    return Scope(limitation=f"the attack is a baseline, and attack={strongest_attack} is the strongest of its kind")


def is_declared_strongest(option: object) -> bool:
    """Whether the class of `option` sets `is_strongest` itself. A subclass is another attack, and inherits no claim."""
    return bool(vars(type(option)).get("is_strongest"))


@dataclass(frozen=True)
class DefenseDescription:
    """What an attack may know about a defense when it declares its scope. It holds no parameters or random state.

    Attributes:
        name: The defense's class name, or its aggregator's if it has no class of its own.
        update_mechanisms: What it does to updates before the server sees them. None if it does not declare that.
        is_built_in_filter: Whether it is one of fedbench's data filters.
    """

    name: str
    update_mechanisms: frozenset[UpdateMechanism] | None
    is_built_in_filter: bool


def describe_defense(defense: Defense) -> DefenseDescription:
    """Return what an attack may know about `defense`."""
    name = type(defense.aggregator if type(defense) is Defense and defense.aggregator else defense).__name__
    is_filter = type(defense).filter_data is not Defense.filter_data
    return DefenseDescription(name, get_update_mechanisms(defense), is_filter and is_built_in(defense))


def get_update_mechanisms(defense: Defense) -> frozenset[UpdateMechanism] | None:
    """What `defense` does to updates before the server sees them. None if it changes them and does not declare how."""
    mechanisms: frozenset[UpdateMechanism] = frozenset()
    # A declaration covers the `transform` that its class has, but not a subclass's override.
    for owner in (defense, *type(defense).__mro__):
        if "update_mechanisms" in vars(owner):
            mechanisms = frozenset(vars(owner)["update_mechanisms"])
            break
        if "transform" in vars(owner):
            return None
    if defense.aggregator and defense.aggregator.hides_updates:
        if not (is_built_in(defense.aggregator) or "averaging" in mechanisms):
            return None
        mechanisms |= {"averaging"}
    if not mechanisms and type(defense).transform is not Defense.transform:
        return None
    return mechanisms


def find_unmodeled_defense(defenses: Sequence[DefenseDescription], modeled: Collection[UpdateMechanism]) -> str | None:
    """A `Scope.limitation` for the first defense that changes updates by a mechanism outside `modeled`, if any."""
    for defense in defenses:
        name, mechanisms = defense.name, defense.update_mechanisms
        if mechanisms is None:
            return (
                f"the defense {name} changes updates in a way that the attack does not model, "
                "and a server that knows the defense may be able to undo it"
            )
        if unmodeled := sorted(mechanisms.difference(modeled)):
            return f"the attack does not adapt to the {unmodeled[0].replace('_', ' ')} of the defense {name}"
    return None
