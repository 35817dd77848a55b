"""The package's version, and that of the files that it writes."""

__version__ = "0.3.0"

FORMAT_VERSION = 1
