from cases import as_tests

test_on_ranks = as_tests("whole_batch")
