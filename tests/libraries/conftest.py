# It needs an environment of its own, so it runs only when it is named, as `make libraries` does.
collect_ignore = ["test_census.py"]
