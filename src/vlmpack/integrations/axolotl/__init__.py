"""The Axolotl plugin. Only `plugin` and `trainer` need Axolotl, so they are imported on use."""


def __getattr__(name: str) -> object:
    if name != "PackingPlugin":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vlmpack.integrations.axolotl.plugin import PackingPlugin

    return PackingPlugin
