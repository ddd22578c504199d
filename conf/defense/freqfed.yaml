# @package defense.freqfed
# FreqFed: the server averages the clients whose weights cluster by their low frequencies.
# Our choices: each trainable tensor has its own DCT, and HDBSCAN's minimum cluster size is a majority.
_target_: fedbench.defenses.settings.FreqFed
