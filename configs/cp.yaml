# Context parallelism: each of two ranks computes half of every sequence.
mesh: {cp: 2}
