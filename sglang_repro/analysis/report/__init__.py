"""The pages and files of `report` and `explain`."""
