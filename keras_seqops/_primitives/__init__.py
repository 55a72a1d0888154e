"""The few computations that every op is made of, each with its gradient and its kernel."""
