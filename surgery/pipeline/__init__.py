"""Running a model whose blocks are placed on stages."""
