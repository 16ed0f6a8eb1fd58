"""`vlmpack train`: the choices that a script would make before it calls a trainer."""
