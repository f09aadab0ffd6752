"""The data plane: collectives over gloo, NCCL or shared memory."""
