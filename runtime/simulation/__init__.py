"""The real scheduler and tree, with a cost model in place of the model, on virtual time."""
