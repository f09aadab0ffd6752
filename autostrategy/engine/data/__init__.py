"""Reading datasets as batches, with the work divided among the ranks."""
