"""Many measurements, in alternating rounds."""
