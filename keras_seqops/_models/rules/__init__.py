"""What each kind of stock layer or op does to a sequence: a module for each kind."""
