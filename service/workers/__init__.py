"""The life of serving processes: starting, draining, watching and replacing them."""
