"""Opening saved adapters, and finding the base model that they were trained on."""
