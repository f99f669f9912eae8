"""Forebear on many processes, with Postgres and S3, all on loopback: the parts of `soak.py`."""
