"""The embedded sampler, which generates on the training ranks and needs no server."""
