// The blocks of model/transformer.py for a few tokens, in one call. No token's result depends on the other tokens.

#include <immintrin.h>
#include <math.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace transformer {

using namespace elementwise;

// model/x86_runner.py fills these structures, as tables of 64-bit integers. An absent tensor has the address 0.
struct Linear {
    long bits, rank;
    const void *weights;
    const float *bias, *a, *b;  // The last two are LoRA's matrices.
};

struct Block {
    const float *input_norm, *post_attention_norm, *q_norm, *k_norm;
    Linear q, k, v, o, gate, up, down;
};

struct Step {
    long layers, width, inner, heads, kv_heads, head_dim, cache_rows, slots, prefix_len, tokens, threads;
    const long *rows, *positions;  // Each token has its own row of the cache and its own position, so none is padding.
    const float *cos, *sin;
    float *cache;         // [layers, key or value, rows, kv_heads, slots, head_dim]
    const float *prefix;  // [layers, key or value, kv_heads, prefix_len, head_dim]
};

static void project(const Step &step, const Linear &layer, float scale, const float *x, long inputs, float *output,
                    long outputs) {
    if (layer.bits == 32)
        floats::linear(x, (const float *)layer.weights, output, step.tokens, inputs, outputs, step.threads);
    else
        tiles::tiles_product(layer.weights, layer.bits, x, output, step.tokens, inputs / 32, outputs, step.threads);
    if (layer.rank) {
        const std::unique_ptr<float[]> thin(new float[step.tokens * (layer.rank + outputs)]);
        float *update = &thin[step.tokens * layer.rank];
        floats::linear(x, layer.a, thin.get(), step.tokens, inputs, layer.rank, step.threads);
        floats::linear(thin.get(), layer.b, update, step.tokens, layer.rank, outputs, step.threads);
        for (long i = 0; i < step.tokens * outputs; i++) output[i] += scale * update[i];
    }
    for (long token = 0; layer.bias && token < step.tokens; token++)
        for (long i = 0; i < outputs; i++) output[token * outputs + i] += layer.bias[i];
}

static void rotate(const Step &step, long token, const float *x, float scale, float *output) {
    const long pairs = step.head_dim / 2;
    const float *cos = step.cos + token * pairs, *sin = step.sin + token * pairs;
#pragma omp simd
    for (long i = 0; i < pairs; i++) {
        const float a = x[i], b = x[pairs + i];
        output[i] = scale * (a * cos[i] - b * sin[i]);
        output[pairs + i] = scale * (a * sin[i] + b * cos[i]);
    }
}

// Add SIZE features of `count` values, each times its weight, to `output`.
template <int SIZE>
static void mix(const float *weights, const float *values, long count, long stride, float *output) {
    __m256 sums[SIZE / 8] = {};
    for (long t = 0; t < count; t++)
        for (int i = 0; i < SIZE / 8; i++) sums[i] += weights[t] * _mm256_loadu_ps(values + t * stride + 8 * i);
    for (int i = 0; i < SIZE / 8; i++) *(__m256_u *)(output + 8 * i) += sums[i];
}

// Store the keys and values, and attend over the prefix and each token's row. The result replaces the queries.
template <int HEAD_DIM>  // With 0, any multiple of 8.
static void attend(const Step &step, long layer, float *queries, const float *keys, const float *values) {
    constexpr long CHUNK = HEAD_DIM ? 64 : 8;
    const long size = HEAD_DIM ? HEAD_DIM : step.head_dim, before = step.prefix_len, group = step.heads / step.kv_heads;
    const long to_values = step.cache_rows * step.kv_heads * step.slots * size;
    const auto cached = [&](long token, long head) {
        return step.cache + 2 * layer * to_values + (step.rows[token] * step.kv_heads + head) * step.slots * size;
    };
#pragma omp parallel num_threads(step.threads)
    {
#pragma omp for
        for (long i = 0; i < step.tokens * step.kv_heads; i++) {
            const long token = i / step.kv_heads;
            float *slot = cached(token, i % step.kv_heads) + (step.positions[token] - before) * size;
            rotate(step, token, keys + i * size, 1, slot);
            std::copy_n(values + i * size, size, slot + to_values);
        }
        std::vector<float> buffer(before + step.slots);
        float *weights = buffer.data();
#pragma omp for schedule(static, step.tokens > 1 ? group : 1)
        for (long i = 0; i < step.tokens * step.heads; i++) {
            const long token = i / step.heads, head = i % step.heads / group, length = step.positions[token] + 1;
            const float *own = cached(token, head),
                        *shared = step.prefix + (2 * layer * step.kv_heads + head) * before * size;
            float *query = queries + i * size, most = -INFINITY, total = 0;
            rotate(step, token, query, 1 / sqrtf(size), query);
            for (long t = 0; t < length; t++) {
                weights[t] = dot(query, t < before ? shared + t * size : own + (t - before) * size, size);
                most = std::max(most, weights[t]);
            }
#pragma omp simd reduction(+ : total)
            for (long t = 0; t < length; t++) total += weights[t] = exponential(weights[t] - most);
            std::fill_n(query, size, 0);
            for (long at = 0; at < size; at += CHUNK) {
                mix<CHUNK>(weights, shared + step.kv_heads * before * size + at, before, size, query + at);
                mix<CHUNK>(weights + before, own + to_values + at, length - before, size, query + at);
            }
            for (long at = 0; at < size; at++) query[at] /= total;
        }
    }
}

// Pass `x` [tokens, width] through every block, in place.
extern "C" void run_blocks(const Step *sizes, const Block *blocks, float eps, float lora_scale, float *x) {
    const Step &step = *sizes;
    const long tokens = step.tokens, width = step.width, inner = step.inner, size = step.head_dim;
    const long q_width = step.heads * size, kv_width = step.kv_heads * size,
               most = tokens * std::max({width, inner, q_width});
    const std::unique_ptr<float[]> buffers(new float[4 * most]);
    float *h = &buffers[0], *q = h + most, *k = q + most, *v = k + most, *gate = q, *up = k;
    for (long layer = 0; layer < step.layers; layer++) {
        const Block &block = blocks[layer];
        rms_norm(x, block.input_norm, eps, h, tokens, width, step.threads);
        project(step, block.q, lora_scale, h, width, q, q_width);
        project(step, block.k, lora_scale, h, width, k, kv_width);
        project(step, block.v, lora_scale, h, width, v, kv_width);
        if (block.q_norm) rms_norm(q, block.q_norm, eps, q, tokens * step.heads, size, step.threads);
        if (block.k_norm) rms_norm(k, block.k_norm, eps, k, tokens * step.kv_heads, size, step.threads);
        (size == 64 ? attend<64> : size == 128 ? attend<128> : attend<0>)(step, layer, q, k, v);
        project(step, block.o, lora_scale, q, q_width, h, width);
        for (long i = 0; i < tokens * width; i++) x[i] += h[i];

        rms_norm(x, block.post_attention_norm, eps, h, tokens, width, step.threads);
        project(step, block.gate, lora_scale, h, width, gate, inner);
        project(step, block.up, lora_scale, h, width, up, inner);
        swiglu(gate, up, gate, tokens * inner, step.threads);
        project(step, block.down, lora_scale, gate, inner, h, width);
        for (long i = 0; i < tokens * width; i++) x[i] += h[i];
    }
}

}  // namespace transformer
