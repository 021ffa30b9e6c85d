"""One module a provider: its routes, what it refuses, and the shape of its replies."""
