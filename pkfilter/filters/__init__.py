"""The inner integral, over the latent path, and simulation on the same steps."""
