"""The flat stack: all of a decoder's layers on [tokens, hidden], with no padding and no mask."""
