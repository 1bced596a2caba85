// Products of bfloat16 matrices, computed in bytes. With VNNI, an instruction multiplies 32 bfloat16s or 64 bytes.
//
// Each row of the left matrix and each column of the right one is cut into blocks, and each block is scaled and
// rounded. Before that, every 16 numbers of both go through a Hadamard transform (as in QuaRot, Ashkboos et al. 2024).
// It is a rotation, so it changes no dot product, and it spreads an outlier that would make a block's steps coarse.
// A result is off by about 1% of a typical one.

#include <omp.h>

#include <memory>

namespace bytes {

using namespace bfloat16;

constexpr long DEPTH = 192;      // A block has up to so many numbers of each of its 32 vectors.
constexpr long MOST_ROWS = 512;  // So much of the left matrix is kept rounded, in the cache.

// Write the Hadamard transform of 8 pairs, and return the largest magnitude in it. A NaN is passed on.
static inline __m512 rotate(const Pairs *pairs, int half, __m512 *rotated) {
    __m512 x[16];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) x[2 * i] = low(pairs[i][half]), x[2 * i + 1] = high(pairs[i][half]);
#pragma GCC unroll 32
    for (int step = 0; step < 32; step++) {
        const int gap = 1 << step / 8, i = step % 8 / gap * 2 * gap + step % gap;
        const __m512 difference = x[i] - x[i + gap];
        x[i] += x[i + gap], x[i + gap] = difference;
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) rotated[i] = x[i];
#pragma GCC unroll 15
    for (int i = 0; i < 15; i++) x[i] = _mm512_range_ps(x[2 * i % 16], x[(2 * i + 1) % 16], 0b1011);
    return x[14];
}

// The instruction wants one factor unsigned. So the right one has 128 added, which the left one's offsets take back.
struct alignas(64) Block {
    __m512 scales[2];
    Words offsets[2], words[DEPTH / 4][2];

    void round(const Vectors &vectors, long first, long start, long depth, bool is_left) {
        Pairs pairs[DEPTH / 2];
        gather(vectors, first, start, depth, pairs);
        const __m512i lowest_bytes = _mm512_set4_epi32(0x0c0c0c0c, 0x08080808, 0x04040404, 0);
        const float shift = 12582912 + (is_left ? 0 : 128);  // A sum with this has a rounded number in its lowest byte.
        for (int half = 0; half < 2; half++) {
            __m512 x[DEPTH];
            __m512i most = {}, sum = {};  // Magnitudes are compared by their bits, so that a NaN wins.
            for (long k = 0; k < depth; k += 16)
                most = _mm512_max_epu32(most, (__m512i)rotate(pairs + k / 2, half, x + k));
            const __m512 inverse = 127 / ((__m512)most + 1e-30f);
            scales[half] = (__m512)most / (127 * 4);  // The transform makes a vector 4 times as long.
            for (long k = 0; k < depth; k += 4) {
                __m512i word = (__m512i)(x[k] * inverse + shift);
                for (int i = 1; i < 4; i++)
                    word = _mm512_mask_shuffle_epi8(word, 0x1111111111111111 << i,
                                                    (__m512i)(x[k + i] * inverse + shift), lowest_bytes);
                words[k / 4][half] = (Words)word;
                if (is_left) sum = _mm512_dpbusd_epi32(sum, _mm512_set1_epi8(-128), word);
            }
            offsets[half] = -(Words)sum;
        }
    }

    // Multiply 8 rows, from lane `first` on, by every column.
    inline void multiply(int first, const Block &right, long depth, Sums *totals, bool adds) const {
        __v16si sums[16];
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) sums[i] = (__v16si)_mm512_set1_epi32(((const int *)offsets)[first + i / 2]);
        for (long start = 0; start < depth / 4; start += 4) {
            // The next block is fetched meanwhile. The calls for the four groups of rows share that out.
            for (int half = 0; half < 2; half++) __builtin_prefetch(&this[1].words[start + first / 8][half]);
#pragma GCC unroll 64
            for (int step = 0; step < 64; step++) {
                const long k = start + step / 16, i = step % 16;
                const __m512i word = _mm512_set1_epi32(((const int *)words[k])[first + i / 2]);
                asm("vpdpbusd %2, %1, %0" : "+v"(sums[i]) : "v"(right.words[k][i % 2]), "v"(word));
            }
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++)
            totals[first + i / 2][i % 2] =
                (adds ? totals[first + i / 2][i % 2] : __m512{}) +
                _mm512_cvtepi32_ps((__m512i)sums[i]) * ((const float *)scales)[first + i / 2] * right.scales[i % 2];
    }
};

// Set `output` [rows, columns] to beta times itself, plus alpha times a @ b. After each factor come its strides.
extern "C" void matmul(const Number *a, long a_row, long a_inner, const Number *b, long b_inner, long b_column,
                       Number *output, long rows, long inner, long columns, float alpha, float beta, long threads) {
    const Vectors left{a, rows, inner, a_row, a_inner}, right{b, columns, inner, b_column, b_inner};
    const long blocks = pieces(inner, DEPTH), depth = 16 * pieces(inner, 16 * blocks), panels = pieces(columns, WIDTH);
    const long most_tiles = pieces(pieces(rows, WIDTH), pieces(rows, MOST_ROWS));
    const long parts = pieces(threads, panels);  // With few columns, the threads also share out the rows.
    const long line_stride = b_inner == 1 ? 32 : b_inner;
    const std::unique_ptr<Block[]> kept(new Block[(most_tiles + threads) * blocks]);
#pragma omp parallel num_threads(threads)
    for (long top = 0; top < rows; top += most_tiles * WIDTH) {
        const long tiles = std::min(most_tiles, pieces(rows - top, WIDTH)), lines = pieces(depth, 4 * tiles);
        Block *panel = &kept[(most_tiles + omp_get_thread_num()) * blocks];
#pragma omp for
        for (long i = 0; i < tiles * blocks; i++)
            kept[i].round(left, top + i / blocks * WIDTH, i % blocks * depth, depth, true);
#pragma omp for schedule(guided)
        for (long i = 0; i < panels * parts; i++) {
            const long column = i / parts * WIDTH, part = i % parts;
            for (long k = 0; k < blocks; k++) panel[k].round(right, column, k * depth, depth, false);
            const Number *ahead = b + (column + WIDTH) * b_column;  // The next panel is fetched meanwhile.
            for (long tile = tiles * part / parts; tile < tiles * (part + 1) / parts; tile++) {
                const long row = top + tile * WIDTH;
                Sums totals[WIDTH];
                for (long k = 0; k < blocks; k++)
                    for (int group = 0; group < 4; group++) {
                        for (long n = 0; n < lines; n++, ahead += line_stride) __builtin_prefetch(ahead, 0, 2);
                        kept[tile * blocks + k].multiply(8 * group, panel[k], depth, totals, k > 0);
                    }
                for (long r = 0; r < std::min(rows - row, WIDTH); r++)
                    store(totals[lane_of(r)], output + (row + r) * columns + column, columns - column, alpha, beta);
            }
        }
    }
}

}  // namespace bytes
