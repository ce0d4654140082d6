"""Networks, their backbones and heads, and the format in which they are stored."""
