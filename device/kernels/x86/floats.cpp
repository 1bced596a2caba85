// Matrix products in float32, for the shapes at which torch's are slow. No row's result depends on the other rows.

#include <immintrin.h>

#include <algorithm>

namespace floats {

using elementwise::sum;

// Compute 4 outputs of a few rows. Meanwhile, fetch the memory `ahead`.
template <int ROWS>
static void multiply(const float *weights, const float *x, float *output, long inputs, long outputs, const float *ahead,
                     long share) {
    __m256 sums[ROWS][4] = {};
    for (long k = 0; k < inputs; k += 8, ahead += share) {
        __builtin_prefetch(ahead), __builtin_prefetch(ahead + share / 2);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            __m256 weight = _mm256_loadu_ps(weights + i * inputs + k);
            asm("" : "+x"(weight));  // Else the compiler loads it again for each row.
            for (int r = 0; r < ROWS; r++) sums[r][i] += weight * _mm256_loadu_ps(x + r * inputs + k);
        }
    }
#pragma GCC unroll 12
    for (int i = 0; i < 4 * ROWS; i++) output[i / 4 * outputs + i % 4] = sum(sums[i / 4][i % 4]);
}

// Compute x @ weights.T for a few rows, with the weights where they lie.
extern "C" void linear(const float *x, const float *weights, float *output, long rows, long inputs, long outputs,
                       long threads) {
    const decltype(multiply<1>) *by_rows[] = {multiply<1>, multiply<2>, multiply<3>};
    const long passes = (rows + 2) / 3, share = (32 + passes - 1) / passes;
#pragma omp parallel for num_threads(threads)
    for (long first = 0; first < outputs; first += 4) {
        const float *own = weights + first * inputs, *ahead = own + 4 * inputs;
        for (long r = 0; r < rows; r += 3, ahead += share * inputs / 8)
            by_rows[std::min(rows - r, 3L) - 1](own, x + r * inputs, output + r * outputs + first, inputs, outputs,
                                                ahead, share);
    }
}

// Set `output` to beta times itself, plus alpha times a @ b, where one side is as short as LoRA's rank.
// `b` is contiguous, and has a multiple of 8 columns. Neither factor is copied.
extern "C" void thin_matmul(const float *a, long a_row, long a_inner, const float *b, float *output, long rows,
                            long inner, long columns, float alpha, float beta, long threads) {
    const long width = 192,
               depth = columns > 64 ? 16 : inner;  // The prefetcher can follow only a few rows of a wide `b`.
#pragma omp parallel for collapse(2) num_threads(threads)
    for (long top = 0; top < rows; top += 8)
        for (long left = 0; left < columns; left += width) {
            const float *of_row[8];
            for (long r = 0; r < 8; r++) of_row[r] = a + std::min(top + r, rows - 1) * a_row;
            for (long start = 0; start < inner; start += depth)
                for (long column = left; column < std::min(left + width, columns); column += 8) {
                    __m256 sums[8] = {};
                    for (long k = start; k < std::min(start + depth, inner); k++)
#pragma GCC unroll 8
                        for (int r = 0; r < 8; r++)
                            sums[r] += of_row[r][k * a_inner] * _mm256_loadu_ps(b + k * columns + column);
#pragma GCC unroll 8
                    for (int r = 0; r < 8; r++) {
                        __m256_u *place = (__m256_u *)(output + (top + r) * columns + column);
                        if (top + r < rows)
                            *place = alpha * sums[r] + (start ? *place : beta ? beta * *place : __m256{});
                    }
                }
        }
}

}  // namespace floats
