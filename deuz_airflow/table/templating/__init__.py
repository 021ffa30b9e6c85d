"""The Jinja behind prompts: what a cell looks like in a template, the sandbox, and the compiler."""
