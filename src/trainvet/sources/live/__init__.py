"""Objects in memory as trees."""
