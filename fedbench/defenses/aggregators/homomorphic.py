"""Aggregation under CKKS encryption. Clients share a secret key; the server only adds ciphertexts."""

from collections.abc import Iterable, Sequence

import numpy as np
import tenseal

from fedbench.defenses.aggregators.confidential import ConfidentialAggregator, decode_mean, encode_update
from fedbench.federation.messages import Update

POLYNOMIAL_DEGREE = 4096  # with a 100-bit modulus, within SEAL's bound for 128-bit security
MODULUS_BITS = [60, 40]  # the first prime holds the data; addition needs no further level
SLOT_COUNT = POLYNOMIAL_DEGREE // 2
# Clients encrypt integers and round what they decrypt. That removes the CKKS error, of about 2 ** -7, so runs are
# reproducible and the decrypted sum does not carry the error from which the key could be recovered.
SCALE_BITS, FRACTION_BITS = 18, 20
VALUE_BITS = MODULUS_BITS[0] - 2 - SCALE_BITS


class CiphertextAccumulator:
    """The server's side of the protocol. `public_context` holds the scheme's parameters and no key."""

    def __init__(self, public_context: bytes) -> None:
        self.context = tenseal.context_from(public_context, n_threads=1)
        self.total: list[tenseal.CKKSVector] = []

    def add_ciphertexts(self, ciphertexts: list[tenseal.CKKSVector]) -> None:
        """Add one client's `ciphertexts` to `total`."""
        for ciphertext in ciphertexts:
            ciphertext.link_context(self.context)
        for total, ciphertext in zip(self.total, ciphertexts, strict=False):
            total.add_(ciphertext)
        self.total = self.total or ciphertexts


class EncryptedAggregator(ConfidentialAggregator):
    """Sums encrypted updates. The arguments are those of `ConfidentialAggregator`."""

    def __init__(self, cohort_size: int, min_cohort: int) -> None:
        super().__init__(cohort_size, min_cohort)
        self._client_context = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS,
            POLYNOMIAL_DEGREE,
            coeff_mod_bit_sizes=MODULUS_BITS,
            encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
            n_threads=1,
        )
        self._client_context.global_scale = 2**SCALE_BITS
        self.public_context = self._client_context.serialize(
            save_secret_key=False, save_galois_keys=False, save_relin_keys=False
        )

    def encrypt_update(self, update: Update, cohort_size: int) -> list[tenseal.CKKSVector]:
        """Encrypt `update`, leaving headroom for a sum of `cohort_size` updates."""
        vector = encode_update(update, FRACTION_BITS, limit=2**VALUE_BITS / cohort_size)
        chunks = np.split(vector.astype(float), range(SLOT_COUNT, len(vector), SLOT_COUNT))
        return [tenseal.ckks_vector(self._client_context, chunk) for chunk in chunks]

    def compute_mean(self, round: int, cohort: Sequence[int], updates: Iterable[Update]) -> Update | None:
        server, contributors = CiphertextAccumulator(self.public_context), 0
        for update in updates:
            ciphertexts = self.encrypt_update(update, len(cohort))
            self.bytes_sent += len(ciphertexts) * len(ciphertexts[0].serialize())
            server.add_ciphertexts(ciphertexts)
            contributors += 1
        if contributors < self.min_cohort:
            return None
        key = self._client_context.secret_key()
        total = np.concatenate([ciphertext.decrypt(key) for ciphertext in server.total])
        return decode_mean(np.rint(total).astype(np.int64), update, FRACTION_BITS, contributors)
