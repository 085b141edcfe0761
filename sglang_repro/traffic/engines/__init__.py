"""The rules of real caches: a file for each engine or vendor."""
