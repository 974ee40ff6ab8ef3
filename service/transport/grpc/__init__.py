"""The Open Inference Protocol over gRPC. Its modules are imported only when `grpc_port` is set.

It speaks HTTP/2 itself. grpcio hands over only whole messages and takes no socket or TLS context from outside, so it
could not time a slow client, count bytes as they arrive or share a port's backlog among workers.
"""
