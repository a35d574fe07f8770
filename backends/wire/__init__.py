"""What crosses between processes, and how it is framed."""
