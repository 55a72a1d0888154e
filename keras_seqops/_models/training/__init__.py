"""What `fit`, `evaluate` and `predict` of a converted model do differently."""
