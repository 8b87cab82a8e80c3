"""The run folder on disk. The journal writes it, and the commands read it. Nothing here needs torch."""
