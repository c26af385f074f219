"""Process groups, and communication between the ranks of one load or save."""
