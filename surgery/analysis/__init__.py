"""Looking at a rewritten model: whether it is right, what it costs, and pictures of it."""
