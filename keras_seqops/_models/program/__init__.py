"""What a plan is made of, and what it keeps track of while a batch runs."""
