"""The Open Inference Protocol over gRPC. Its modules are imported only when `grpc_port` is set."""

import os

# grpc reads these at import. Its fork handlers are needless, since our child processes exec at once.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Its own lines are not in the log's format, and any peer can cause them with a bad handshake.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
