"""What a saved adapter needs, beyond peft's files, to load onto the same base model again."""
