"""The `attack` group. Calling an option with the attacker's Knowledge builds the attack."""

from typing import TYPE_CHECKING

from fedbench.settings import Settings

if TYPE_CHECKING:
    from fedbench.attacks.base import Attack, Knowledge


class NoAttack(Settings):
    """`attack=none`: only train the federation."""

    def __call__(self, knowledge: Knowledge) -> Attack:
        from fedbench.attacks.base import Attack

        return Attack(knowledge)
