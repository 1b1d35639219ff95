"""What all families share: the scorer and trainer interfaces, the gradient loop and ensembles."""
