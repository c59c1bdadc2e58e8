"""Runs plans on one rank's device."""
