"""Why prompts miss the cache. Each cause comes with its fix, so that its cost can be counted."""
