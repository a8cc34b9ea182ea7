"""What a server needs once others can reach it: keys, limits, more hosts and manifests."""
