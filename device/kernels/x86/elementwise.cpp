// Kernels that take one pass over memory. They compute in floats, and a `Number` is a float or a bfloat16.

#include <immintrin.h>
#include <math.h>

#include <algorithm>

namespace elementwise {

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

// Write each row's log softmax at its target, and replace its logits by cross-entropy's gradient, softmax - one_hot.
extern "C" void cross_entropy(Number *logits, const long *targets, float *log_probs, long rows, long size,
                              long threads) {
#pragma omp parallel for num_threads(threads)
    for (long r = 0; r < rows; r++) {
        Number *row = logits + r * size;
        float most = -INFINITY;
        const float target = row[targets[r]];
#pragma omp simd reduction(max : most)
        for (long i = 0; i < size; i++) most = row[i] > most ? (float)row[i] : most;
        double total = 0;
        for (long start = 0; start < size; start += 256) {  // A float would lose the many small terms.
            const long end = std::min(start + 256, size);
            float part = 0;
#pragma omp simd reduction(+ : part)
            for (long i = start; i < end; i++) {
                const float term = exponential(row[i] - most);
                row[i] = term, part += term;
            }
            total += part;
        }
        const float inverse = 1 / total;
        for (long i = 0; i < size; i++) row[i] = row[i] * inverse;
        row[targets[r]] = expm1f(log_probs[r] = target - most - log(total));
    }
}

static inline float sigmoid(float x) {
    const float small = exponential(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

extern "C" void swiglu(const Number *gate, const Number *up, Number *output, long size, long threads) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > FEWEST_SHARED)
    for (long i = 0; i < size; i++) output[i] = gate[i] * sigmoid(gate[i]) * up[i];
}

extern "C" void swiglu_backward(const Number *gate, const Number *up, const Number *upstream, Number *grad_gate,
                                Number *grad_up, long size, long threads) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > FEWEST_SHARED)
    for (long i = 0; i < size; i++) {
        const float open = sigmoid(gate[i]), part = upstream[i] * open;
        grad_gate[i] = part * up[i] * (1 + gate[i] * (1 - open));
        grad_up[i] = part * gate[i];
    }
}

extern "C" void rms_norm(const float *x, const float *weight, float eps, Number *output, long rows, long width,
                         long threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > FEWEST_SHARED)
    for (long r = 0; r < rows; r++) {
        const float *row = x + r * width, scale = 1 / sqrtf(dot(row, row, width) / width + eps);
        for (long i = 0; i < width; i++) output[r * width + i] = row[i] * scale * weight[i];
    }
}

// Also write each row's `scales`, the inverse of its root mean square.
extern "C" void rms_norm_backward(const float *x, const float *weight, float eps, const Number *upstream, float *grad_x,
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

}  // namespace elementwise
