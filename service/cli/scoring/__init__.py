"""`ortserve predict` on a table's file, of any size. Its modules need pyarrow."""
