// The product of floats and weights in Q4_0 or Q8_0. quantized/tiles.py says how the weights are laid out.
//
// Each block of 32 inputs is rounded to 16-bit integers with a scale of its own. One instruction then multiplies 16 of
// them, where it would multiply 8 floats, and no weight is converted. A row's result does not depend on the other rows.

#include <immintrin.h>

#include <algorithm>
#include <memory>

namespace tiles {

template <int BITS>
struct Weights {  // One block of 32 inputs, for 16 outputs.
    __m256i_u codes[BITS][2];
    __m128i_u scales[2];

    // Return two neighboring inputs' codes for 8 outputs, in 16 bits each.
    __m256i pairs(int pair, int half) const {
        if (BITS == 8) return _mm256_cvtepi8_epi16(((const __m128i_u *)codes)[2 * pair + half]);
        return _mm256_srli_epi16(codes[pair / 4][half], pair % 4 * 4) & _mm256_set1_epi16(15);
    }
};

struct Inputs {
    int pairs[16];
    int offset;  // What the -8 of Q4_0's codes adds to each output.
    float scale;
};

static void round_block(const float *x, Inputs &block) {
    const __m256i magnitude = _mm256_set1_epi32(0x7fffffff);
    __m256i sizes = _mm256_setzero_si256();  // As integers, so that a NaN is the largest and reaches the output.
    for (int i = 0; i < 32; i += 8) sizes = _mm256_max_epi32(sizes, magnitude & *(const __m256i_u *)(x + i));
    sizes = _mm256_max_epi32(sizes, _mm256_permute2x128_si256(sizes, sizes, 1));
    sizes = _mm256_max_epi32(sizes, _mm256_shuffle_epi32(sizes, 0b01001110));
    sizes = _mm256_max_epi32(sizes, _mm256_shuffle_epi32(sizes, 0b10110001));
    block.scale = ((__m256)sizes)[0] / 32767;
    const float inverse = block.scale > 1e-37f ? 1 / block.scale : 0;
    __v8si sums = {};
    for (int i = 0; i < 32; i += 16) {
        const __m256i first = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i) * inverse);
        const __m256i second = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i + 8) * inverse);
        *(__m256i_u *)(block.pairs + i / 2) = _mm256_permute4x64_epi64(_mm256_packs_epi32(first, second), 0b11011000);
        sums += (__v8si)first + (__v8si)second;
    }
    block.offset = 0;
    for (int i = 0; i < 8; i++) block.offset -= 8 * sums[i];
}

// Compute 16 outputs of a few rows, which share the work of unpacking the codes. Meanwhile, fetch the memory `ahead`.
template <int BITS, int ROWS>
static void multiply(const Weights<BITS> *weights, const Inputs *inputs, float *output, long blocks, long outputs,
                     const char *ahead, long bytes_per_block) {
    __m256 totals[ROWS][2] = {};
    for (long b = 0; b < blocks; b++, ahead += bytes_per_block) {
        for (long byte = 0; byte < bytes_per_block; byte += 64) __builtin_prefetch(ahead + byte);
        __v8si sums[ROWS][2];
        for (int r = 0; r < ROWS; r++)
            sums[r][0] = sums[r][1] = __v8si{} + (BITS == 4 ? inputs[r * blocks + b].offset : 0);
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++) {
            const __m256i levels[2] = {weights[b].pairs(k, 0), weights[b].pairs(k, 1)};
            for (int r = 0; r < ROWS; r++) {
                const __m256i pair = _mm256_set1_epi32(inputs[r * blocks + b].pairs[k]);
                for (int half = 0; half < 2; half++) {
                    sums[r][half] += (__v8si)_mm256_madd_epi16(levels[half], pair);
                    asm("" : "+x"(sums[r][half]));  // Else the compiler reorders the sum, and runs out of registers.
                }
            }
        }
        for (int half = 0; half < 2; half++) {
            const __m256 scales = _mm256_cvtph_ps(weights[b].scales[half]);
            for (int r = 0; r < ROWS; r++) {
                const __m256 scaled = _mm256_cvtepi32_ps((__m256i)sums[r][half]) * inputs[r * blocks + b].scale;
                totals[r][half] = _mm256_fmadd_ps(scaled, scales, totals[r][half]);
            }
        }
    }
    for (int r = 0; r < ROWS; r++)
        for (int half = 0; half < 2; half++) _mm256_storeu_ps(output + r * outputs + 8 * half, totals[r][half]);
}

template <int BITS>
static void product(const Weights<BITS> *weights, const float *x, float *output, long rows, long blocks, long outputs,
                    long threads) {
    const long most_rows = 32;  // Their inputs stay in the cache while the weights pass.
    const decltype(multiply<BITS, 1>) *by_rows[] = {multiply<BITS, 1>, multiply<BITS, 2>, multiply<BITS, 3>,
                                                    multiply<BITS, 4>};
    const std::unique_ptr<Inputs[]> inputs(new Inputs[rows * blocks]);
    if (rows == 1)  // One thread rounds a single row sooner than several can wait for each other.
        for (long i = 0; i < blocks; i++) round_block(x + 32 * i, inputs[i]);
#pragma omp parallel num_threads(threads)
    {
        if (rows > 1) {
#pragma omp for
            for (long i = 0; i < rows * blocks; i++) round_block(x + 32 * i, inputs[i]);
        }
        for (long first = 0; first < rows; first += most_rows) {
            const long end = std::min(first + most_rows, rows);
            const long share =
                sizeof(Weights<BITS>) / ((end - first + 3) / 4);  // Each pass fetches some of the next tile.
#pragma omp for nowait
            for (long tile = 0; tile < outputs / 16; tile++) {
                const Weights<BITS> *own = weights + tile * blocks;
                const char *ahead = (const char *)(own + (end - first > 4 ? blocks : 6));
                for (long r = first; r < end; r += 4, ahead += share * blocks)
                    by_rows[std::min(end - r, 4L) - 1](own, &inputs[r * blocks], output + r * outputs + 16 * tile,
                                                       blocks, outputs, ahead, share);
            }
        }
    }
}

template <int BITS>
static void dequantize(const Weights<BITS> *weights, float *output, long blocks, long outputs, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long input = 0; input < 32 * blocks; input++)
        for (long start = 0; start < outputs; start += 8) {
            const Weights<BITS> &block = weights[start / 16 * blocks + input / 32];
            const __v8si pairs = (__v8si)block.pairs(input % 32 / 2, start / 8 % 2);
            const __v8si levels = ((input % 2 ? pairs : pairs << 16) >> 16) - (BITS == 4 ? 8 : 0);
            const __m256 scales = _mm256_cvtph_ps(block.scales[start / 8 % 2]);
            _mm256_storeu_ps(output + input * outputs + start, _mm256_cvtepi32_ps((__m256i)levels) * scales);
        }
}

extern "C" void tiles_product(const void *weights, long bits, const float *x, float *output, long rows, long blocks,
                              long outputs, long threads) {
    if (bits == 4)
        product((const Weights<4> *)weights, x, output, rows, blocks, outputs, threads);
    else
        product((const Weights<8> *)weights, x, output, rows, blocks, outputs, threads);
}

// Write the transposed matrix, [inputs, outputs].
extern "C" void tiles_transposed(const void *weights, long bits, float *output, long blocks, long outputs,
                                 long threads) {
    if (bits == 4)
        dequantize((const Weights<4> *)weights, output, blocks, outputs, threads);
    else
        dequantize((const Weights<8> *)weights, output, blocks, outputs, threads);
}

}  // namespace tiles
