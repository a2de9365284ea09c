"""What surrounds a job while it runs: the current run, middleware, and the ways to end early."""
