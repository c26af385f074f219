"""What works with no plugin installed. Each is found by its entry point, like any other."""
