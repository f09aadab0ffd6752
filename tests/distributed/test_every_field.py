from cases import as_tests

test_on_ranks = as_tests("every_field", timeout=120)
