"""Models of other libraries, trained under the engine and in plain eager Paddle. `run_census.py --help` says how."""
