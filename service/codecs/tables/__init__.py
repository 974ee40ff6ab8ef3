"""Records, CSV, Parquet and Arrow. Only `formats`, `columns` and `records` can be imported without pyarrow."""
