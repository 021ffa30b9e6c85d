"""Output schemas: read once into a `Shape`, rewritten for each provider, and checked against replies."""
