// Causal attention in bfloat16, within each of some sequences that lie end to end.
//
// It takes 32 queries at a time, with one in each lane, so that a softmax needs no sum across lanes. Only their scores
// exist at once, and the backward pass computes them again.

#include <memory>

namespace attention {

using namespace bfloat16;

// Multiply 8 rows by 32 vectors. The rows have `count` words, which are `step` apart.
// If this is inlined, the compiler keeps the sums in memory.
[[gnu::noinline]] static void multiply(const void *left, long stride, long step, const Pairs *right, long count,
                                       Sums *totals, bool adds = false) {
    __m512 sums[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) sums[i] = adds ? totals[i / 2][i % 2] : __m512{};
    for (long k = 0; k < count; k++)
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) {
            const __m512i word = _mm512_set1_epi32(((const int *)left)[i / 2 * stride + k * step]);
            asm("vdpbf16ps %2, %1, %0" : "+v"(sums[i]) : "v"(right[k][i % 2]), "v"(word));
        }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) totals[i / 2][i % 2] = sums[i];
}

// One head of one sequence, as [length, size]. Its tokens are `stride` apart.
struct Head {
    Number *data;
    long length, size, stride;
    long padded = WIDTH * pieces(length, WIDTH), parts = pieces(size, WIDTH);

    Vectors tokens() const { return {data, length, size, stride, 1}; }
    Vectors channels() const { return {data, size, length, 1, stride}; }
    void store_token(long token, long part, const Sums &sums) const {
        if (token < length) store(sums, data + token * stride + part * WIDTH, size - part * WIDTH);
    }
};

template <class Item>
static std::unique_ptr<Item[]> zeros(long count) {
    return std::unique_ptr<Item[]>(new Item[count]());
}

// The keys or the values of a head. Each method works on the queries from `top` on, and on all the keys that they see.
struct Seen : Head {
    const std::unique_ptr<Words[]> rows = zeros<Words>(padded * parts);
    const std::unique_ptr<Pairs[]> columns = zeros<Pairs>(parts * padded / 2);
    const std::unique_ptr<Pairs[]> work = zeros<Pairs>(std::max(padded, WIDTH * parts) / 2);

    Seen(const Head &head) : Head(head) {
        for (long part = 0; part < parts; part++) {
            gather(channels(), part * WIDTH, 0, padded, &columns[part * padded / 2]);
            for (long j = 0; j < length; j++)
                rows[j * parts + part] = load(data + j * stride + part * WIDTH, size - part * WIDTH);
        }
    }

    // Compute this @ queries.T.
    void score(const Head &queries, long top, Sums *scores) const {
        gather(queries.tokens(), top, 0, size, &work[0]);
        for (long j = 0; j < top + WIDTH; j += 8)
            multiply(&rows[j * parts], parts * 16, 1, &work[0], pieces(size, 2), scores + j);
    }

    // Compute weights.T @ this.
    void mix(const Sums *weights, long top, const Head &output) const {
        for (long j = 0; j < top + WIDTH; j += 2)
            for (int half = 0; half < 2; half++) work[j / 2][half] = join(weights[j][half], weights[j + 1][half]);
        for (long part = 0; part < parts; part++) {
            Sums totals[WIDTH];
            for (long lane = 0; lane < WIDTH; lane += 8)
                multiply((int *)&work[0] + lane, 1, WIDTH, &columns[part * padded / 2], (top + WIDTH) / 2,
                         totals + lane);
            for (long i = 0; i < WIDTH; i++) output.store_token(top + i, part, totals[lane_of(i)]);
        }
    }

    // Add weights @ queries to a gradient, which is [parts, padded].
    void spread(const Sums *weights, long top, const Head &queries, Sums *gradient) const {
        Words *words = work[0];
        for (long j = 0; j < top + WIDTH; j++) words[j] = join(weights[j][0], weights[j][1]);
        for (long part = 0; part < parts; part++) {
            Pairs right[WIDTH / 2];
            gather(queries.channels(), part * WIDTH, top, WIDTH, right);
            for (long j = 0; j < top + WIDTH; j += 8)
                multiply(words + j, 16, 1, right, 16, gradient + part * padded + j, true);
        }
    }
};

// Replace each query's scores by the softmax of those that are not in its future, times `scale`.
static void softmax(Sums *scores, long top, float scale) {
    for (int half = 0; half < 2; half++) {
        const __m512 never = __m512{} - INFINITY;
        __m512 most = never, total = {};
        for (long j = top; j < top + WIDTH; j++)
            scores[j][half] = 2 * LANES + half >= (unsigned)(j - top) ? scores[j][half] : never;
        for (long j = 0; j < top + WIDTH; j++) most = _mm512_max_ps(most, scores[j][half]);
        for (long j = 0; j < top + WIDTH; j++) {
            const __m512 x = (scores[j][half] - most) * (scale * 1.44269504f),
                         rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
            const __m512 power =
                1 + rest * (0.695976f + rest * (0.224940f + rest * 0.079083f));  // It is 2^rest within 0.02%.
            total += scores[j][half] = x < -80 ? __m512{} : _mm512_scalef_ps(power, x);
        }
        const __m512 inverse = 1 / total;
        for (long j = 0; j < top + WIDTH; j++) scores[j][half] *= inverse;
    }
}

// The tensors are [tokens, heads, size]. Without `grad_query`, it writes `mixed`. Otherwise `mixed` is the upstream
// gradient, and it writes the three others. The keys' and the values' have a head for each query head, still to be
// added up.
extern "C" void attend(Number *query, Number *key, Number *value, Number *mixed, Number *grad_query, Number *grad_key,
                       Number *grad_value, const int *offsets, long sequences, long heads, long kv_heads, long size,
                       long threads) {
    const float scale = 1 / sqrtf(size);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long i = 0; i < sequences * heads; i++) {
        const long start = offsets[i / heads], length = offsets[i / heads + 1] - start;
        const auto head = [&](Number *data, long count) {
            return Head{data + (start * count + i % heads * count / heads) * size, length, size, count * size};
        };
        const Seen keys = head(key, kv_heads), values = head(value, kv_heads);
        const long padded = keys.padded, sums = grad_query ? keys.parts * padded : 0;
        const auto weights = zeros<Sums>(padded), grad = zeros<Sums>(padded), of_keys = zeros<Sums>(sums),
                   of_values = zeros<Sums>(sums);
        for (long top = 0; top < length; top += WIDTH) {
            keys.score(head(query, heads), top, &weights[0]);
            softmax(&weights[0], top, scale);
            if (!grad_query) {
                values.mix(&weights[0], top, head(mixed, heads));
                continue;
            }
            values.score(head(mixed, heads), top, &grad[0]);
            for (int half = 0; half < 2; half++) {
                __m512 mean = {};
                for (long j = 0; j < top + WIDTH; j++) mean += weights[j][half] * grad[j][half];
                for (long j = 0; j < top + WIDTH; j++)
                    grad[j][half] = weights[j][half] * (grad[j][half] - mean) * scale;
            }
            keys.mix(&grad[0], top, head(grad_query, heads));
            keys.spread(&grad[0], top, head(query, heads), &of_keys[0]);
            values.spread(&weights[0], top, head(mixed, heads), &of_values[0]);
        }
        for (long n = 0; n < sums; n++) {
            head(grad_key, heads).store_token(n % padded, n / padded, of_keys[n]);
            head(grad_value, heads).store_token(n % padded, n / padded, of_values[n]);
        }
    }
}

}  // namespace attention
