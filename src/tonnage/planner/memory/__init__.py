"""The sizes of the plan's items, apart from weights and KV cache, and the budgets that they must fit."""
