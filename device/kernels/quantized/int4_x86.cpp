// The product of Q4_0 weights and floats, for AVX2. int4_x86.py says how the weights are laid out.
//
// Each block of 32 inputs is rounded to 16-bit integers with a scale of its own. One instruction then multiplies 16 of
// them, where it would multiply 8 floats, and no weight is converted. A row's result does not depend on the other rows.

#include <immintrin.h>
#include <stdint.h>

struct Weights {  // One block of 32 inputs, for 16 outputs.
    __m256i_u codes[4][2];
    __m128i_u scales[2];
};

struct Inputs {
    int32_t pairs[16];
    int32_t offset;  // What the codes' -8 adds to each output.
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

// Compute 16 outputs of a few rows, which share the work of unpacking the codes.
template <int ROWS>
static void multiply(const Weights *weights, const Inputs *inputs, float *output, long blocks, long outputs) {
    const __m256i nibble = _mm256_set1_epi16(15);
    __m256 totals[ROWS][2] = {};
    for (long b = 0; b < blocks; b++) {
        for (int line = 0; line < 5; line++) __builtin_prefetch((const char *)(weights + b + 6) + 64 * line);
        __m256i sums[ROWS][2];
        for (int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = _mm256_set1_epi32(inputs[r * blocks + b].offset);
        for (int quarter = 0; quarter < 4; quarter++) {
            __m256i codes[2] = {weights[b].codes[quarter][0], weights[b].codes[quarter][1]};
            for (int k = 0; k < 4; k++) {
                const __m256i levels[2] = {k < 3 ? codes[0] & nibble : codes[0], k < 3 ? codes[1] & nibble : codes[1]};
                for (int r = 0; r < ROWS; r++) {
                    const __m256i pair = _mm256_set1_epi32(inputs[r * blocks + b].pairs[4 * quarter + k]);
                    for (int half = 0; half < 2; half++) {
                        sums[r][half] = _mm256_add_epi32(sums[r][half], _mm256_madd_epi16(levels[half], pair));
                        asm("" : "+x"(sums[r][half]));  // Else the compiler reorders the sum, and runs out of registers.
                    }
                }
                for (int half = 0; half < 2; half++) codes[half] = _mm256_srli_epi16(codes[half], 4);
            }
        }
        for (int half = 0; half < 2; half++) {
            const __m256 scales = _mm256_cvtph_ps(weights[b].scales[half]);
            for (int r = 0; r < ROWS; r++) {
                const __m256 scaled = _mm256_cvtepi32_ps(sums[r][half]) * inputs[r * blocks + b].scale;
                totals[r][half] = _mm256_fmadd_ps(scaled, scales, totals[r][half]);
            }
        }
    }
    for (int r = 0; r < ROWS; r++)
        for (int half = 0; half < 2; half++) _mm256_storeu_ps(output + r * outputs + 8 * half, totals[r][half]);
}

extern "C" void product(const Weights *weights, const float *x, float *output, long rows, long blocks, long outputs,
                        long threads) {
    const long most_rows = 32;  // Their inputs stay in the cache while the weights pass.
    Inputs *inputs = new Inputs[rows * blocks];
    if (rows == 1)  // One thread rounds a single row sooner than several can wait for each other.
        for (long i = 0; i < blocks; i++) round_block(x + 32 * i, inputs[i]);
#pragma omp parallel num_threads(threads)
    {
        if (rows > 1) {
#pragma omp for
            for (long i = 0; i < rows * blocks; i++) round_block(x + 32 * i, inputs[i]);
        }
        for (long first = 0; first < rows; first += most_rows) {
            const long end = first + most_rows < rows ? first + most_rows : rows;
#pragma omp for nowait
            for (long tile = 0; tile < outputs / 16; tile++) {
                for (long r = first; r < end; r += end - r >= 4 ? 4 : 1) {
                    const auto some_rows = end - r >= 4 ? multiply<4> : multiply<1>;
                    float *corner = output + r * outputs + 16 * tile;
                    some_rows(weights + tile * blocks, inputs + r * blocks, corner, blocks, outputs);
                }
            }
        }
    }
    delete[] inputs;
}

// Write the transposed matrix, [inputs, outputs].
extern "C" void dequantize(const Weights *weights, float *output, long blocks, long outputs, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long input = 0; input < 32 * blocks; input++) {
        const int quarter = input % 32 / 8, shift = input % 2 * 16 + input % 8 / 2 * 4;
        for (long start = 0; start < outputs; start += 8) {
            const Weights &block = weights[start / 16 * blocks + input / 32];
            const __v8si levels = ((__v8si)block.codes[quarter][start / 8 % 2] >> shift & 15) - 8;
            const __m256 scales = _mm256_cvtph_ps(block.scales[start / 8 % 2]);
            _mm256_storeu_ps(output + input * outputs + start, _mm256_cvtepi32_ps((__m256i)levels) * scales);
        }
    }
}
