"""The hooks, the records that they return, and the manager that calls them. Imports no torch."""
