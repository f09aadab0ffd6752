# These need an environment of their own, so they run only when they are named, as `make libraries` does.
collect_ignore = ["test_census.py", "test_detector.py", "test_smollm2.py"]
