"""The earlier attacks that mGAN-AI is compared with."""
