// Kernels in float32, for the shapes at which torch's are slow. No row's result depends on the other rows.

#include <immintrin.h>
#include <math.h>

#include <algorithm>

namespace floats {

constexpr long FEWEST_SHARED = 8192;  // One thread finishes fewer numbers before another has started.

// Return exp(x) for x <= 0, to float32's precision, in a form that the compiler can vectorize. A tiny result is 0,
// since denormal numbers would be slow in what follows.
static inline float exponential(float x) {
    const float shifted = std::max(x * 1.44269504f, -126.0f) + 12582912;  // Its last bits are a rounded power of two.
    const float power = shifted - 12582912, rest = x - power * 0.693359375f + power * 2.12194440e-4f;
    float series = 1;
    for (int term = 7; term > 0; term--) series = 1 + series * rest * (1.0f / term);
    union {
        float number;
        unsigned bits;
    } two_to_power = {shifted};
    two_to_power.bits = (two_to_power.bits + 127) << 23;
    return x < -60 ? 0 : series * two_to_power.number;
}

static inline float sum(__m256 lanes) {
    __m128 half = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

static inline float dot(const float *a, const float *b, long size) {
    __m256 sums = {};
    for (long i = 0; i < size; i += 8) sums += _mm256_loadu_ps(a + i) * _mm256_loadu_ps(b + i);
    return sum(sums);
}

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

// Write each row's log softmax at its target, and replace its logits by cross-entropy's gradient, softmax - one_hot.
extern "C" void cross_entropy(float *logits, const long *targets, float *log_probs, long rows, long size,
                              long threads) {
#pragma omp parallel for num_threads(threads)
    for (long r = 0; r < rows; r++) {
        float *row = logits + r * size, most = -INFINITY;
        const float target = row[targets[r]];
#pragma omp simd reduction(max : most)
        for (long i = 0; i < size; i++) most = row[i] > most ? row[i] : most;
        double total = 0;
        for (long start = 0; start < size; start += 256) {  // A float would lose the many small terms.
            const long end = std::min(start + 256, size);
            float part = 0;
#pragma omp simd reduction(+ : part)
            for (long i = start; i < end; i++) part += row[i] = exponential(row[i] - most);
            total += part;
        }
        const float inverse = 1 / total;
        for (long i = 0; i < size; i++) row[i] *= inverse;
        row[targets[r]] = expm1f(log_probs[r] = target - most - log(total));
    }
}

static inline float sigmoid(float x) {
    const float small = exponential(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

extern "C" void swiglu(const float *gate, const float *up, float *output, long size, long threads) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > FEWEST_SHARED)
    for (long i = 0; i < size; i++) output[i] = gate[i] * sigmoid(gate[i]) * up[i];
}

extern "C" void swiglu_backward(const float *gate, const float *up, const float *upstream, float *grad_gate,
                                float *grad_up, long size, long threads) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > FEWEST_SHARED)
    for (long i = 0; i < size; i++) {
        const float open = sigmoid(gate[i]), part = upstream[i] * open;
        grad_gate[i] = part * up[i] * (1 + gate[i] * (1 - open));
        grad_up[i] = part * gate[i];
    }
}

extern "C" void rms_norm(const float *x, const float *weight, float eps, float *output, long rows, long width,
                         long threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > FEWEST_SHARED)
    for (long r = 0; r < rows; r++) {
        const float *row = x + r * width, scale = 1 / sqrtf(dot(row, row, width) / width + eps);
        for (long i = 0; i < width; i++) output[r * width + i] = row[i] * scale * weight[i];
    }
}

// Also write each row's `scales`, the inverse of its root mean square.
extern "C" void rms_norm_backward(const float *x, const float *weight, float eps, const float *upstream, float *grad_x,
                                  float *scales, long rows, long width, long threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > FEWEST_SHARED)
    for (long r = 0; r < rows; r++) {
        const float *row = x + r * width, scale = scales[r] = 1 / sqrtf(dot(row, row, width) / width + eps);
        float *grad = grad_x + r * width;
        for (long i = 0; i < width; i++) grad[i] = upstream[r * width + i] * weight[i] * scale;
        const float along_x = dot(grad, row, width) * scale * scale / width;
        for (long i = 0; i < width; i++) grad[i] -= row[i] * along_x;
    }
}

}  // namespace floats
