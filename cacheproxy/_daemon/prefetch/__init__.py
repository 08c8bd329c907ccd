"""Jobs, their manifests, and what is fetched next for them."""
