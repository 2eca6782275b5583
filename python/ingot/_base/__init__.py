"""What every part needs, and needs nothing itself."""
