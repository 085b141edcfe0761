"""Back ends on the other side of an HTTP connection."""
