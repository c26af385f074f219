"""Converting a checkpoint's state dict to the names and shapes that the model has."""
