"""A sweep whose launches run on the workers of a dask.distributed cluster."""
