"""The formats of tools and benchmarks. Each `read` lists a folder, if it has that format."""
