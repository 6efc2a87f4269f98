"""A trained network in forms that work without this package."""
