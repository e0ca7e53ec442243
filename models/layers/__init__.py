"""Stand-ins for torch's layers."""
