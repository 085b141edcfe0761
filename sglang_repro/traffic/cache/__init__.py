"""The hit rates that caches could reach."""
