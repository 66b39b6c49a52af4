"""What all of capture shares: patches, descriptions of tensors, storages and snapshots."""
