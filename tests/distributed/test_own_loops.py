from cases import as_tests

test_on_ranks = as_tests("own_loops")
