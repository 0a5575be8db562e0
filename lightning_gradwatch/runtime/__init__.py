"""What we need of torch: layers, shards and ranks, hooks, patches, snapshots, and its private names."""
