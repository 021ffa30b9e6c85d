"""Speed and memory, measured in one run: `tox -e bench`. Nothing here is a test."""
