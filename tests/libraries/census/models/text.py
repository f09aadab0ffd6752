"""Batches of tokens, padded on the right as the language libraries' collators pad them."""

import numpy as np

from census.case import SAMPLES, sized

VOCAB, LENGTH, IGNORED = sized(96, 8192), sized(12, 256), -100


def padded(rng, length=LENGTH):
    """Tokens and their mask. The first sample is the longest, and 0 pads the others."""
    lengths = np.array([length, *rng.integers(length // 2, length, SAMPLES - 1)])
    mask = (np.arange(length) < lengths[:, None]).astype("int64")
    return rng.integers(3, VOCAB, mask.shape) * mask, mask


def causal(rng):
    """For fine-tuning: the labels are the next tokens, except in the prompt and the padding."""
    ids, mask = padded(rng)
    labels = np.full_like(ids, IGNORED)
    labels[:, :-1] = np.where(mask[:, 1:], ids[:, 1:], IGNORED)
    labels[np.arange(LENGTH) < rng.integers(1, 4, (SAMPLES, 1))] = IGNORED
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def masked(rng):
    ids, mask = padded(rng)
    hidden = (rng.random(ids.shape) < 0.3) & (mask == 1)
    hidden[:, 1] = True
    return {"input_ids": np.where(hidden, 2, ids), "attention_mask": mask, "labels": np.where(hidden, ids, IGNORED)}


def sentence_pairs(rng):
    ids, mask = padded(rng)
    types = (np.arange(LENGTH) >= rng.integers(2, 5, (SAMPLES, 1))) * mask
    return {"input_ids": ids, "token_type_ids": types, "attention_mask": mask, "labels": rng.integers(0, 3, SAMPLES)}


def translation(rng):
    (ids, mask), (target, live) = padded(rng), padded(rng, sized(8, 128))
    shifted = np.concatenate([np.ones((SAMPLES, 1), "int64"), target[:, :-1]], 1)
    labels = np.where(live, target, IGNORED)
    return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": shifted, "labels": labels}


def permuted(rng):
    """A token sees those before it in a random order, and the last three of that order are predicted."""
    ids = rng.integers(3, VOCAB, (SAMPLES, LENGTH))
    order = rng.random(ids.shape).argsort(1)
    rank, targets = order.argsort(1), order[:, -3:]
    return {
        "input_ids": ids,
        "perm_mask": ((rank[:, :, None] <= rank[:, None]) & (rank[:, None] >= LENGTH - 3)).astype("float32"),
        "target_mapping": np.eye(LENGTH, dtype="float32")[targets],
        "labels": np.take_along_axis(ids, targets, 1),
    }
