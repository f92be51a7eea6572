"""What is frozen at submission: the code, small data, git's state and jobctl itself."""
