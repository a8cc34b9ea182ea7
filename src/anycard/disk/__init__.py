"""What anycard keeps on disk, who is using it, and its removal: models, builds and images."""
