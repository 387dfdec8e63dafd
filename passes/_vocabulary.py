"""Finding the tables and the heads that ``tensor_parallel`` splits by vocabulary."""

from torch import nn


def vocabulary_layers(model: nn.Module, in_blocks: set[nn.Module]) -> set[nn.Module]:
    """The largest embedding tables, and the tables and linear layers that have a vocabulary in common."""
    outside = [module for module in model.modules() if module not in in_blocks]
    tables = [module for module in outside if isinstance(module, nn.Embedding)]
    sizes = {table.num_embeddings for table in tables}
    linears = (module for module in outside if isinstance(module, nn.Linear))
    heads = [x for x in linears if x.out_features in sizes and x.out_features != x.in_features]
    tied = {id(weight) for table in tables for weight in table.parameters()}
    heads += [x for x in outside if isinstance(x, nn.Linear) and not tied.isdisjoint(map(id, x.parameters()))]
    wanted = {max(sizes, default=0), *(head.out_features for head in heads)}
    return {*heads, *(table for table in tables if table.num_embeddings in wanted)}


def table_obstacle(module: nn.Module) -> str | None:
    """Why the rows of an embedding can't be looked up in parts, if there is a reason."""
    if isinstance(module, nn.Embedding) and (module.max_norm or module.sparse or module.scale_grad_by_freq):
        return "it has max_norm, sparse or scale_grad_by_freq"
    return None
