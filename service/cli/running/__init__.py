"""ortserve run and ortserve compare, on files or on a server."""
