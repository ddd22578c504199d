"""Secure aggregation by pairwise masks (Bonawitz et al., CCS 2017), for an honest-but-curious server.

Keys come from the operating system, not from the run's seed. Masks cancel exactly, so runs are still reproducible.
"""

import hashlib
import secrets
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedbench.defenses.aggregators.confidential import ConfidentialAggregator, decode_mean, encode_update
from fedbench.federation.messages import Update

FRACTION_BITS = 32
KEY_BYTES, SHARE_BYTES = 32, 66
SHAMIR_PRIME = 2**521 - 1
BLOCK_WORDS = 2**15  # of a mask that are generated at a time, to stay in the CPU cache
ZERO_BLOCK = memoryview(bytes(8 * BLOCK_WORDS))

PublicKeys = dict[int, X25519PublicKey]


class MaskedAggregator(ConfidentialAggregator):
    """Runs the protocol for all parties. The arguments are those of `ConfidentialAggregator`."""

    def compute_mean(self, round: int, cohort: Sequence[int], updates: Iterable[Update]) -> Update | None:
        # With a majority threshold, the server cannot get both kinds of share by announcing two sets of survivors.
        threshold = max(self.min_cohort, len(cohort) // 2 + 1)
        clients = {index: MaskingClient(index) for index in cohort}
        public_keys = {index: client.public_key for index, client in clients.items()}
        for client in clients.values():
            client.share_secrets(clients, threshold)
            self.bytes_sent += KEY_BYTES + 2 * SHARE_BYTES * (len(cohort) - 1)

        total, survivors = None, []
        for update in updates:
            assert update.sender is not None
            masked = clients[update.sender].mask_update(update, public_keys)
            self.bytes_sent += masked.nbytes
            total = masked if total is None else np.add(total, masked, out=total)
            survivors.append(update.sender)
        if total is None or len(survivors) < threshold:
            return None

        shares = {index: clients[index].reveal_shares(survivors) for index in survivors}
        self.bytes_sent += SHARE_BYTES * len(survivors) * len(cohort)
        remove_masks(total, public_keys, shares, threshold)
        return decode_mean(total, update, FRACTION_BITS, len(survivors))


class MaskingClient:
    """The secrets of the client with this `index` for one round."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._key = X25519PrivateKey.generate()
        # Without the self mask, the server could declare a slow client dropped and unmask its update.
        self._self_mask_seed = secrets.token_bytes(KEY_BYTES)
        self._shares: dict[int, tuple[int, int]] = {}
        self.public_key = self._key.public_key()

    def share_secrets(self, cohort: dict[int, MaskingClient], threshold: int) -> None:
        """Give each member of `cohort` a share of the seed and of the key. `threshold` shares recover either."""
        seed_shares = split_secret(self._self_mask_seed, cohort, threshold)
        key_shares = split_secret(self._key.private_bytes_raw(), cohort, threshold)
        for index, peer in cohort.items():
            peer._shares[self.index] = (seed_shares[index], key_shares[index])

    def mask_update(self, update: Update, peers: PublicKeys) -> np.ndarray:
        """Encode `update`, and add the self mask and a pairwise mask for each of `peers`."""
        vector = encode_update(update, FRACTION_BITS, limit=2**63 / len(peers))
        _apply_mask(vector, self._self_mask_seed, subtract=False)
        _apply_pairwise_masks(vector, self.index, self._key, peers)
        return vector

    def reveal_shares(self, survivors: Sequence[int]) -> dict[int, int]:
        """Return a seed share for each of `survivors` and a key share for each dropout: never both, and only once."""
        shares, self._shares = self._shares, {}
        return {index: seed if index in survivors else key for index, (seed, key) in shares.items()}


def remove_masks(total: np.ndarray, public_keys: PublicKeys, shares: dict[int, dict[int, int]], threshold: int) -> None:
    """Remove the survivors' self masks and the dropouts' uncanceled pairwise masks, as the server does.

    Args:
        total: The sum of the masked updates, which is changed in place.
        public_keys: The key of each member of the cohort.
        shares: The result of each survivor's `reveal_shares`.
        threshold: The number of shares that recover a secret.
    """
    survivors = {index: public_keys[index] for index in shares}
    for index in public_keys:
        secret = recover_secret({holder: shares[holder][index] for holder in list(shares)[:threshold]})
        if index in survivors:
            _apply_mask(total, secret, subtract=True)
        else:
            _apply_pairwise_masks(total, index, X25519PrivateKey.from_private_bytes(secret), survivors)


def split_secret(secret: bytes, holders: Iterable[int], threshold: int) -> dict[int, int]:
    """Return a Shamir share of the 32-byte `secret` for each of `holders`. Fewer than `threshold` reveal nothing."""
    coefficients = [int.from_bytes(secret), *(secrets.randbelow(SHAMIR_PRIME) for _ in range(threshold - 1))]
    return {
        holder: sum(value * (holder + 1) ** power for power, value in enumerate(coefficients)) % SHAMIR_PRIME
        for holder in holders
    }


def recover_secret(shares: dict[int, int]) -> bytes:
    """Invert `split_secret` by Lagrange interpolation. `shares` is keyed by holder."""
    secret = 0
    for holder, share in shares.items():
        for other in shares.keys() - {holder}:
            share = share * (other + 1) * pow(other - holder, -1, SHAMIR_PRIME) % SHAMIR_PRIME
        secret += share
    return (secret % SHAMIR_PRIME).to_bytes(KEY_BYTES)


def _apply_mask(vector: np.ndarray, seed: bytes, *, subtract: bool) -> None:
    """Add or subtract the AES-CTR keystream of `seed`, in place and modulo 2 ** 64."""
    keystream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    for start in range(0, len(vector), BLOCK_WORDS):
        block = vector[start : start + BLOCK_WORDS]
        mask = np.frombuffer(keystream.update(ZERO_BLOCK[: block.nbytes]), np.int64)
        (np.subtract if subtract else np.add)(block, mask, out=block)


def _apply_pairwise_masks(vector: np.ndarray, owner: int, key: X25519PrivateKey, peers: PublicKeys) -> None:
    """In each pair of clients, the lower index adds their shared mask and the higher index subtracts it."""
    for peer, public_key in peers.items():
        if peer != owner:
            _apply_mask(vector, hashlib.sha256(key.exchange(public_key)).digest(), subtract=peer < owner)
