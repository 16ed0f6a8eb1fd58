"""Making a loader use the helper process, which a short run would not."""


def moved(loader):
    """The loader at its start, once it has tried to move as it would in a long run."""
    where = loader._offload
    list(loader)
    where._cost = 1e9
    loader.rewind(0)
    list(loader)
    where.mover.join()
    loader.rewind(0)
    return loader
