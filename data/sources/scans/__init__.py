"""From the data paths and flags to an index: which scans are needed, and under which rules."""
