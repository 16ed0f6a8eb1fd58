"""Finding, measuring and decoding the media that a record names."""
