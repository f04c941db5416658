"""One rank: allocates the plan, loads the weights, replays steps and samples."""
