"""From a source to a checkpoint: its folder, its weight files, and the files beside them."""
