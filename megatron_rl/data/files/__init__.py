"""Readers that turn JSON, CSV, Parquet and other files into rows."""
