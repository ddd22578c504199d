"""The networks that federations train, and the generative priors that attacks use."""
