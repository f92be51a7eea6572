"""What a run still needs done. There is no daemon: supervisors and commands all call the same code."""
