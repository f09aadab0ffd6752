"""What quantization and pruning do to tensors, and the smaller model that they export."""
