"""What the login node, the supervisor and the ranks share. It loads with the standard library alone."""
