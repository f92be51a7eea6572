"""One file for each built-in task. `catalog.TASKS` names them."""
