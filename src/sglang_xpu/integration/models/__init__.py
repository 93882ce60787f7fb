"""Features that only one architecture needs."""
