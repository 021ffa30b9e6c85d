"""Send a table through an LLM batch API and get it back with an answer and a cost on every row.

The public names are listed in `__init__.pyi` and loaded on first use, so that parsing a DAG or asking for
`deuz --help` pays only for what it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
