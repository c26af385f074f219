"""The order of the steps of a load. Start with `loadstone.pipeline.run`."""
