"""What `benchmark` is made of: a protocol, a plan of runs, the folder they fill, and results."""
