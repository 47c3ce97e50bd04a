"""What is wrong with a machine, a log or a repository, and what a run did."""
