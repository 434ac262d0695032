"""The indices of each row's largest scores, by insertion: most scores fail one comparison and cost nothing more."""

from .simd import Pointer, kernel, offset, share


@kernel
def select(part: int, parts: int, scores: Pointer, stride: int, out: Pointer, rows: int, size: int, k: int) -> None:
    first, end = share(rows, 1, part, parts)
    for row in range(first, end):
        values, best = offset(scores, row * stride), offset(out, row * k)
        least = values[0]
        for index in range(size):
            value = values[index]
            if index < k or value > least:
                place = min(index, k - 1)
                while place and value > values[best[place - 1]]:
                    best[place] = best[place - 1]
                    place -= 1
                best[place] = index
                least = values[best[min(index, k - 1)]]
