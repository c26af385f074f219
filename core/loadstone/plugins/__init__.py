"""The hooks, and the manager that finds and calls their implementations. Imports no torch."""
