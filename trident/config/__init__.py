"""Options, each declared once as a dataclass field, and the configs made of them."""
