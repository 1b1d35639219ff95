"""Computing, caching and loading the frozen inputs of training."""
