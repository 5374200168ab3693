"""The tile generator's programs for attention and for the merge of its splits."""
