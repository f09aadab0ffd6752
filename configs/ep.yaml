# Expert parallelism: each of two ranks holds half of the experts, and tokens travel to theirs.
# The model must have experts, as the bundled moe-tiny does.
mesh: {ep: 2}
