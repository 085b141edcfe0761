"""Where a prefix can be resumed, in a model with recurrent or windowed layers."""
