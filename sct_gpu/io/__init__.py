"""Sources and sinks of CSR row chunks. Nothing else opens files or asks what type a matrix is."""
