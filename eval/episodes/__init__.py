"""Episodes, the environments that they take place in, and their rewards. Training and `kindling eval` share them."""
