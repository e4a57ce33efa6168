"""From the items that readers give to padded batches: coding, splitting, augmenting and batching."""
