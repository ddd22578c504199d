# No defense.
{}
