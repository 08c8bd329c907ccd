"""How versions and bytes get from an origin into the cache."""
