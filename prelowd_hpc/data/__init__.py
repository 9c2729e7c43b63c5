"""Datasets as HDF5 shards with a manifest: writing, verifying, reading and generating them."""
