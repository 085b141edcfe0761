"""Which cached leaf goes first when the pool is full. These use only what a user's policy can."""
