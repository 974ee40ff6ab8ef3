"""JSON, npy and npz to and from tensors."""
