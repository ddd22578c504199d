"""Readers of CSV, TSV and JSON records."""
