"""From tensors to partial sums that merge over calls, shards and ranks, and from those to rows."""
