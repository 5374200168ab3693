"""The rules that recognise a norm, its weight and bias, its residual add and its quantiser."""
