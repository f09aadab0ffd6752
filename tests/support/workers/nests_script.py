"""A user's script that fits with `compute_loss` on a list of dicts per batch."""

from nests import Net, of_records, records, rng, sgd

from autostrategy import auto

model = Net()
engine = auto.Engine(model, optimizer=sgd(model), compute_loss=of_records)
engine.fit([records(rng(), 8)], batch_size=None)
