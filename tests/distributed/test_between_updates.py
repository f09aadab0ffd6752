from cases import as_tests

test_on_ranks = as_tests("between_updates", timeout=180)
