"""The model runner of one rank: it allocates the plan, loads the weights, replays steps and samples."""
