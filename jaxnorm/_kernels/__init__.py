"""The back ends that a primitive can be lowered to, and the choice among them."""
