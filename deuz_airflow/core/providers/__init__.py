"""One module a protocol or batch API. They describe calls and read replies, and do no I/O."""
