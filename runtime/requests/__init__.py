"""A request's life: it is checked and tokenised, and its sampled tokens become a reply."""
