"""The providers' HTTP APIs on loopback, with a bill and fault switches, for tests and for `deuz demo`.

Nothing here uses the package's own request writers, reply readers or prices, so it cannot share their mistakes.
Names load on first use, because pytest imports this package at every start to find the fixture.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
