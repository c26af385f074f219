"""From the plugins' answers to a checked plan. Nothing here reads a weight."""
