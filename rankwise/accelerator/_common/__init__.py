"""Helpers and tables that the interface and the devices share."""
