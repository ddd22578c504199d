# Attack an update captured from your own training, without simulating a federation.
# See docs/reference/captures.md.
_target_: fedbench.captures.settings.Capture
path: null  # the capture's directory
truth: null  # a directory of the client's real images, against which the result is scored
