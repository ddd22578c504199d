# @package defense.krum
# Krum: the server selects the update that is closest to its nearest neighbors.
_target_: fedbench.defenses.settings.Krum
malicious: 1  # the number of malicious clients to tolerate. A round needs 2 * malicious + 3 clients
keep: 1  # above 1 is Multi-Krum: the mean of this many updates
