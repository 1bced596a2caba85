// Products of float32 matrices, computed in integers. An instruction multiplies 8 floats, 16 shorts or 32 bytes.
//
// Each row of the left matrix and each column of the right one is cut into blocks, and each block is scaled and
// rounded. The scale limits the block's Euclidean length, so by the Cauchy-Schwarz inequality no dot product of two
// overflows. In 16 bits a result is off by about 0.02% of a typical one, as in TF32. In 8 bits it is off by about 1.5%.

#include <immintrin.h>
#include <omp.h>
#include <string.h>

#include <algorithm>
#include <memory>

namespace integers {

constexpr long WIDTH = 16, DEPTH = 256;
constexpr long MOST_ROWS = 512, MOST_BLOCKS = 4;  // So much of the left matrix is kept rounded, in the cache.

struct Vectors {  // The rows of a left matrix, or the columns of a right one.
    const float *data;
    long stride, inner_stride;
};

struct Product {
    long rows, inner, columns;
    float alpha, beta;
    bool is_symmetric;  // Its size is then a multiple of 8.
};

using Floats = __m256[DEPTH][2];  // A part of each of 16 vectors, with one vector in each lane.
using Totals = __m256[4][2];      // 4 rows of 16 outputs.

static long pieces(long size, long unit) { return (size + unit - 1) / unit; }

static __v8si rounded(__m256 values) { return (__v8si)_mm256_cvtps_epi32(values); }

// The addend keeps a block of zeros from being divided by zero. A NaN reaches the output by way of its scale.
static __m256 length(__m256 squares) { return _mm256_sqrt_ps(squares + 1e-30f); }

// Add the products of `count` words of 4 rows and of 16 columns to `sums`. A word is 32 bits of neighboring integers.
template <class Sums, class Multiply>
static inline void add_products(const __v8si (*left)[2], long first, const __v8si (*right)[2], long count,
                                Sums (&sums)[4][2], Multiply multiply) {
    const int *rows = (const int *)left + first;
    asm("" : "+r"(rows), "+r"(right));  // Else the compiler computes every address ahead, and keeps them in memory.
#pragma GCC unroll 2
    for (long k = 0; k < count; k++)
#pragma GCC unroll 4
        for (int r = 0; r < 4; r++) {
            const __m256i word = _mm256_set1_epi32(rows[WIDTH * k + r]);
            sums[r][0] += (Sums)multiply((__m256i)right[k][0], word);
            sums[r][1] += (Sums)multiply((__m256i)right[k][1], word);
        }
}

struct alignas(64) Shorts {  // Up to 256 numbers of each vector make one block.
    static constexpr long UNIT = 16;
    __v8si words[DEPTH / 2][2];
    __m256 scales[2];

    void round(const Floats &x, long depth, bool) {
        for (int half = 0; half < 2; half++) {
            __m256 squares[4] = {};
            for (long k = 0; k < depth; k += 4)
                for (int i = 0; i < 4; i++) squares[i] += x[k + i][half] * x[k + i][half];
            scales[half] = length(squares[0] + squares[1] + squares[2] + squares[3]) / 32000;
            const __m256 inverse = 1 / scales[half];
            for (long k = 0; k < depth; k += 2)
                words[k / 2][half] = (rounded(x[k][half] * inverse) & 0xffff) | rounded(x[k + 1][half] * inverse) << 16;
        }
    }

    void multiply(long first, const Shorts &right, long depth, Totals &totals) const {
        __v8si sums[4][2];
#pragma GCC unroll 4
        for (int r = 0; r < 4; r++) sums[r][0] = sums[r][1] = __v8si{};
        add_products(words, first, right.words, depth / 2, sums,
                     [](auto a, auto b) { return _mm256_madd_epi16(a, b); });
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            totals[i / 2][i % 2] = _mm256_cvtepi32_ps((__m256i)sums[i / 2][i % 2]) *
                                   ((const float *)scales)[first + i / 2] * right.scales[i % 2];
    }
};

// Here a block has 64 numbers, and each half of a word has a 16-bit sum of its own. The instruction wants one factor
// unsigned, and must not saturate. So the right one has 7 bits and 64 added, which the left one's offsets take back.
struct alignas(64) Bytes {
    static constexpr long UNIT = 64;
    __v8si words[DEPTH / 4][2], offsets[DEPTH / UNIT][2];
    __m256 scales[DEPTH / UNIT][2];

    void round(const Floats &x, long depth, bool is_left) {
        const float most = is_left ? 127 : 63, longest = is_left ? 211 : 150;  // Rounding adds under 2.9 to a length.
        for (long start = 0; start < depth; start += UNIT)
            for (int half = 0; half < 2; half++) {
                __m256 sums[4] = {}, largest = {};
                for (long k = start; k < start + UNIT; k += 4)
                    for (int i = 0; i < 4; i++) {
                        const __m256 squares = x[k + i][half] * x[k + i][half];
                        sums[i] += squares, largest = _mm256_max_ps(largest, squares);
                    }
                const __m256 first = sums[0] + sums[1], second = sums[2] + sums[3];
                const __m256 limit =
                    _mm256_max_ps(largest / (most * most), _mm256_max_ps(first, second) / (longest * longest));
                const __m256 inverse = 1 / (scales[start / UNIT][half] = length(limit + 0 * (first + second)));
                __v16hi offset = {};
                for (long k = start; k < start + UNIT; k += 4) {
                    __v8si word = {};
                    for (int i = 0; i < 4; i++)
                        word |= (rounded(x[k + i][half] * inverse) + (is_left ? 0 : 64) & 0xff) << 8 * i;
                    words[k / 4][half] = word;
                    offset -= (__v16hi)_mm256_maddubs_epi16(_mm256_set1_epi8(64), (__m256i)word);
                }
                offsets[start / UNIT][half] = (__v8si)offset;
            }
    }

    void multiply(long first, const Bytes &right, long depth, Totals &totals) const {
#pragma GCC unroll 4
        for (int r = 0; r < 4; r++) totals[r][0] = totals[r][1] = __m256{};
        for (long block = 0; block < depth / UNIT; block++) {
            __v16hu sums[4][2];  // They wrap around on the way, and end in range.
#pragma GCC unroll 4
            for (int r = 0; r < 4; r++)
                sums[r][0] = sums[r][1] = (__v16hu)_mm256_set1_epi32(((const int *)offsets[block])[first + r]);
            add_products(words + 16 * block, first, right.words + 16 * block, 16, sums,
                         [](auto a, auto b) { return _mm256_maddubs_epi16(a, b); });
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++) {
                const __m256 sum =
                    _mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sums[i / 2][i % 2], _mm256_set1_epi16(1)));
                totals[i / 2][i % 2] +=
                    sum * ((const float *)scales[block])[first + i / 2] * right.scales[block][i % 2];
            }
        }
    }
};

// Copy 8 numbers of each of 8 vectors, so that each vector has a lane.
static void transpose(const float *x, long stride, __m256 *columns) {
    for (int k = 0; k < 8; k += 4) {
        __m256 rows[4], twos[4];
        for (int i = 0; i < 4; i++)
            rows[i] = _mm256_set_m128(_mm_loadu_ps(x + (i + 4) * stride + k), _mm_loadu_ps(x + i * stride + k));
        for (int i = 0; i < 4; i += 2)
            twos[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]), twos[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
        for (int i = 0; i < 2; i++) {
            columns[2 * (k + 2 * i)] = _mm256_shuffle_ps(twos[i], twos[i + 2], 0x44);
            columns[2 * (k + 2 * i + 1)] = _mm256_shuffle_ps(twos[i], twos[i + 2], 0xee);
        }
    }
}

// Round `depth` numbers from `start` on, of up to 16 of the `count` vectors from `first` on. The rest is zero.
template <class Panel>
static void round_panel(Vectors vectors, long first, long count, long start, long depth, bool is_left, Panel &panel) {
    const float *x = vectors.data + first * vectors.stride + start * vectors.inner_stride;
    const long padded = Panel::UNIT * pieces(depth, Panel::UNIT);
    Floats copy;
    long k = 0;
    if (count >= WIDTH && vectors.inner_stride == 1)
        for (int half = 0; half < 2; half++)
            for (k = 0; k + 8 <= depth; k += 8)
                transpose(x + 8 * half * vectors.stride + k, vectors.stride, &copy[k][half]);
    else if (count >= WIDTH && vectors.stride == 1)
        for (; k < depth; k++)
            for (int half = 0; half < 2; half++)
                copy[k][half] = _mm256_loadu_ps(x + k * vectors.inner_stride + 8 * half);
    for (; k < padded; k++) {
        copy[k][0] = copy[k][1] = __m256{};
        for (long i = 0; k < depth && i < std::min(count, WIDTH); i++)
            ((float *)copy[k])[i] = x[i * vectors.stride + k * vectors.inner_stride];
    }
    panel.round(copy, padded, is_left);
}

// Set up to 16 by 16 outputs to beta times themselves, plus alpha times the product.
template <class Panel>
[[gnu::noinline]] static void multiply_panels(const Panel &left, const Panel &right, long rows, long columns,
                                              long depth, float *output, long stride, float alpha, float beta) {
    for (long first = 0; first < std::min(rows, WIDTH); first += 4, output += 4 * stride) {
        for (int r = 0; r < 4; r++)
            __builtin_prefetch(output + r * stride, 1), __builtin_prefetch(output + r * stride + 15, 1);
        Totals totals;
        left.multiply(first, right, Panel::UNIT * pieces(depth, Panel::UNIT), totals);
        if (first + 4 <= rows && columns >= WIDTH) {
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++) {
                __m256_u *place = (__m256_u *)(output + i / 2 * stride) + i % 2;
                *place = beta ? alpha * totals[i / 2][i % 2] + beta * *place : alpha * totals[i / 2][i % 2];
            }
        } else {
            float edge[4][WIDTH];
            memcpy(edge, totals, sizeof edge);
            for (long r = 0; r < std::min(rows - first, 4L); r++)
                for (long i = 0; i < std::min(columns, WIDTH); i++)
                    output[r * stride + i] = alpha * edge[r][i] + (beta ? beta * output[r * stride + i] : 0);
        }
    }
}

// Do the work for each index. Threads take what is left as they get free, since one may be on a slower core.
template <class Work>
static void each(long count, bool is_shared, Work work) {
    if (is_shared) {
#pragma omp for schedule(dynamic, 1 + count / (16 * omp_get_num_threads()))
        for (long i = 0; i < count; i++) work(i);
    } else {
        for (long i = 0; i < count; i++) work(i);
    }
}

// If the product `is_shared`, all threads call this together. `kept` has room for a part of the left matrix.
template <class Panel>
static void multiply(const Product &product, Vectors left, Vectors right, float *output, Panel *kept, bool is_shared) {
    const long rows = product.rows, inner = product.inner, columns = product.columns;
    const long block = Panel::UNIT * pieces(inner, Panel::UNIT * pieces(inner, DEPTH));
    const long height = WIDTH * pieces(rows, WIDTH * pieces(rows, MOST_ROWS));
    for (long top = 0; top < rows; top += height)
        for (long start = 0; start < inner; start += MOST_BLOCKS * block) {
            const long tiles = pieces(std::min(rows - top, height), WIDTH),
                       blocks = std::min(pieces(inner - start, block), MOST_BLOCKS);
            each(tiles * blocks, is_shared, [&](long i) {
                const long row = top + i / blocks * WIDTH, k = start + i % blocks * block;
                round_panel(left, row, rows - row, k, std::min(block, inner - k), true,
                            kept[i % blocks * tiles + i / blocks]);
            });
            each(pieces(columns, WIDTH), is_shared, [&](long i) {
                const long column = i * WIDTH,
                           needed = product.is_symmetric ? std::min(tiles, i + 1 - top / WIDTH) : tiles;
                for (long b = 0, k = start; b < blocks && needed > 0; b++, k += block) {
                    const long depth = std::min(block, inner - k);
                    Panel panel;
                    round_panel(right, column, columns - column, k, depth, false, panel);
                    for (long tile = 0, row = top; tile < needed; tile++, row += WIDTH)
                        multiply_panels(kept[b * tiles + tile], panel, rows - row, columns - column, depth,
                                        output + row * columns + column, columns, product.alpha, k ? 1 : product.beta);
                }
            });
        }
    if (product.is_symmetric)
        each(rows / 8, is_shared, [&](long i) {
            for (long j = 0; j <= i; j++) {
                __m256 mirrored[8][2];
                transpose(output + 8 * (j * columns + i), columns, mirrored[0]);
                for (long r = 0; r < 8; r++)  // On the diagonal, only the lower triangle is replaced.
                    memcpy(output + (8 * i + r) * columns + 8 * j, mirrored[r], sizeof(float) * (j < i ? 8 : r));
            }
        });
}

// Set each `output` [rows, columns] to beta times itself, plus alpha times a @ b. After each factor come its strides.
extern "C" void matmul(const float *a, long a_batch, long a_row, long a_inner, const float *b, long b_batch,
                       long b_inner, long b_column, float *output, long batch, long rows, long inner, long columns,
                       float alpha, float beta, long bits, long is_symmetric, long threads) {
    const Product product{rows, inner, columns, alpha, beta, is_symmetric != 0};
    const bool is_shared = batch < 2 * threads;  // Otherwise each thread takes whole matrices.
    const long panels = pieces(std::min(rows, MOST_ROWS), WIDTH) * std::min(pieces(inner, DEPTH), MOST_BLOCKS);
    const std::unique_ptr<Shorts[]> memory(new Shorts[panels * (is_shared ? 1 : threads)]);
#pragma omp parallel num_threads(threads)
    each(batch, !is_shared, [&](long i) {
        const Vectors left{a + i * a_batch, a_row, a_inner}, right{b + i * b_batch, b_column, b_inner};
        Shorts *kept = &memory[is_shared ? 0 : omp_get_thread_num() * panels];
        if (bits == 8)
            multiply(product, left, right, output + i * rows * columns, (Bytes *)kept, is_shared);
        else
            multiply(product, left, right, output + i * rows * columns, kept, is_shared);
    });
}

}  // namespace integers
