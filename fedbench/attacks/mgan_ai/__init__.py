"""mGAN-AI (Wang et al., INFOCOM 2019; Song et al., JSAC 2020)."""
