"""The torch.compile backend, and the partitioner for Inductor."""
