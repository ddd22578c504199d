# No experiment tracker: only the files in the output directory.
_target_: fedbench.reporting.settings.Logger
mode: disabled
