"""The release number, which driver and workers must share."""

__version__ = "0.2.0"
