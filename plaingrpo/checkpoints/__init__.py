"""Saves a run however it ends, and brings it back: snapshots, their files, and signals."""
