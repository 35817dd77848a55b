"""Runs that were measured: tables, and the files of benchmark tools."""
