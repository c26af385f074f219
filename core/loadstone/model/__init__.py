"""From a config to a model on the meta device."""
