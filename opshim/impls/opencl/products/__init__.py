"""Matrix products, and the convolutions and attention that are built on them."""
