"""Values, and the rules that need nothing but values. Every layer above may use them, and none does I/O."""
