"""What makes a split model compute as the whole one: hooks around its own modules."""
