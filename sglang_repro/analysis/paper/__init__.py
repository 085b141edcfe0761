"""The paper's claims, and the verdict that results give on each."""
