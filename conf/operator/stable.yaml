# A trainable matrix whose forecasts never grow.
_target_: deepkoop.StableOperator
