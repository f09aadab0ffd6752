"""From a graph's ops back to PIR programs, which Paddle's executor runs."""
