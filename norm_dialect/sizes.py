"""Integer rounding. `ceil_div` and `round_up` also take PyTorch's symbolic sizes, and add no guard."""


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
