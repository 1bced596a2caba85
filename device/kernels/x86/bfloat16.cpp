// The bfloat16 type, and the layout in which AVX-512 multiplies it: 32 vectors side by side, with one in each lane.

#include <immintrin.h>

#include <algorithm>

struct Number {  // The upper half of a float.
    unsigned short bits;
    void operator=(float x) {
        const unsigned whole = __builtin_bit_cast(unsigned, x);
        bits = (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
    }
    operator float() const { return __builtin_bit_cast(float, (unsigned)bits << 16); }
};

namespace bfloat16 {

struct Vectors {  // The rows of a left matrix, or the columns of a right one. One of the strides is 1.
    const Number *data;
    long count, size, stride, inner_stride;
};

using Words = __v16su;   // A word is 32 bits of neighboring numbers.
using Pairs = Words[2];  // A word of each even vector, and then one of each odd vector.
using Sums = __m512[2];  // A float for each, in the same order.

constexpr long WIDTH = 32;
constexpr Words LANES = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

static long lane_of(long vector) { return vector / 2 + vector % 2 * 16; }
static long pieces(long size, long unit) { return (size + unit - 1) / unit; }
static __mmask32 first_lanes(long count) { return count >= 32 ? ~0u : count > 0 ? (1u << count) - 1 : 0; }
static Words load(const Number *x, long count) { return (Words)_mm512_maskz_loadu_epi16(first_lanes(count), x); }
static __m512 low(Words words) { return (__m512)(words << 16); }
static __m512 high(Words words) { return (__m512)(words & 0xffff0000); }

// Interleave the first 8 rows with the last 8. Doing that four times transposes them.
static inline void interleave(Words (&rows)[16]) {
    const Words order = LANES / 2 + LANES % 2 * 16;
    Words next[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++)
        next[i] = (Words)_mm512_permutex2var_epi32((__m512i)rows[i / 2], (__m512i)(order + i % 2 * 8),
                                                   (__m512i)rows[i / 2 + 8]);
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) rows[i] = next[i];
}

// Copy `depth` numbers from `start` on, of the vectors from `first` on. Those beyond a vector's end are zero.
// `pairs` has room for a multiple of 32 numbers.
static void gather(const Vectors &vectors, long first, long start, long depth, Pairs *pairs) {
    const long count = vectors.count - first, size = vectors.size - start, step = vectors.inner_stride;
    const Number *x = vectors.data + first * vectors.stride + start * step;
    for (int half = 0; half < 2 && step == 1; half++)
        for (long k = 0; k < depth; k += 32) {
            Words rows[16];
#pragma GCC unroll 16
            for (long i = 0; i < 16; i++)
                rows[i] = load(x + std::min(2 * i + half, count - 1) * vectors.stride + k, size - k);
            interleave(rows), interleave(rows), interleave(rows), interleave(rows);
#pragma GCC unroll 16
            for (int i = 0; i < 16; i++) pairs[k / 2 + i][half] = rows[i];
        }
    for (long k = 0; k < depth && step != 1; k += 2) {
        const Words a = k < size ? load(x + k * step, count) : Words{},
                    b = k + 1 < size ? load(x + (k + 1) * step, count) : Words{};
        pairs[k / 2][0] = (a & 0xffff) | b << 16, pairs[k / 2][1] = a >> 16 | (b & 0xffff0000);
    }
}

// Return words that have a number of `first`, and then one of `second`.
static Words join(__m512 first, __m512 second) {
    return (Words)_mm512_permutexvar_epi16((__m512i)(LANES | (LANES + 16) << 16),
                                           (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

// Set up to 32 outputs to beta times themselves, plus alpha times the sums.
static void store(const Sums &sums, Number *output, long count, float alpha = 1, float beta = 0) {
    const Words old = load(output, beta ? count : 0);
    const Words words = join(alpha * sums[0] + beta * low(old), alpha * sums[1] + beta * high(old));
    _mm512_mask_storeu_epi16(output, first_lanes(count), (__m512i)words);
}

}  // namespace bfloat16
