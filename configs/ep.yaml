# Expert parallelism: each of two ranks holds half of the experts, and tokens travel to theirs.
mesh: {ep: 2}
