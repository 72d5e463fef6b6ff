"""`PATCHER_SEQUENCE_PARALLEL`: the ranks of a group compute each packed row together."""
