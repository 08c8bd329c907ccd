"""The index of what is on the disk, and its persistence."""
