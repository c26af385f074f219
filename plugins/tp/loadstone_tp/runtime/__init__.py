"""The hooks, collectives and checks with which a sharded model computes as the full one does."""
