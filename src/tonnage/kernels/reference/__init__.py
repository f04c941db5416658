"""The slow, obvious back end, in torch. The others are tested against it; its temporaries are not in the plan."""
