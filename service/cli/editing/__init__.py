"""ortserve edit, on a file or on a server."""
