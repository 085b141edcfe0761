"""The order in which waiting sequences are admitted. These use only what a user's policy can."""
