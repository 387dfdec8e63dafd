"""Devices, process groups, meshes and collectives: the only package that calls ``torch.distributed``."""
