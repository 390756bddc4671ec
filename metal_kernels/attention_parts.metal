// Causal attention for a few tokens of up to eight sequences, each over its own KV buffer. A SIMD
// group takes one query head over one part of the context, and reads each key once for all tokens.
// It writes the unnormalized sum of the values, with the highest score and the weights' total.

constexpr uint PER_LANE = DIM / 32;
constexpr uint TOGETHER = 4;  // Positions that are read at once, to overlap their latency.

const uint lane = thread_index_in_simdgroup;
const uint part = threadgroup_position_in_grid.x;
const uint head = thread_position_in_grid.y;
const uint batch = threadgroup_position_in_grid.z;
const uint parts = numbers[0];
const uint length = numbers[2 * batch + 1];
const size_t capacity = numbers[2 * batch + 2];
const auto keys = reinterpret_cast<const device qn_pack<T, PER_LANE>*>(BUFFER_OF(batch)) +
                  head / (HQ / HKV) * capacity * 32 + lane;
const auto values = keys + HKV * capacity * 32;
const size_t row = (size_t(batch) * HQ + head) * TOKENS;

float query[TOKENS][PER_LANE];
float sum[TOKENS][PER_LANE] = {};
float peak[TOKENS];
float mass[TOKENS] = {};
#pragma unroll
for (uint t = 0; t < TOKENS; ++t) {
  peak[t] = -1e30f;  // Finite, so that a part with nothing to see has no weight, and no NaN.
#pragma unroll
  for (uint i = 0; i < PER_LANE; ++i) {
    query[t][i] = static_cast<float>(queries[(row + t) * DIM + lane * PER_LANE + i]) * SCALE;
  }
}

for (uint start = part * TOGETHER; start < length; start += parts * TOGETHER) {
  qn_pack<T, PER_LANE> key[TOGETHER];
  qn_pack<T, PER_LANE> value[TOGETHER];
#pragma unroll
  for (uint n = 0; n < TOGETHER; ++n) {
    const size_t position = metal::min(start + n, length - 1);
    key[n] = keys[position * 32];
    value[n] = values[position * 32];
  }
#pragma unroll
  for (uint t = 0; t < TOKENS; ++t) {
    float scores[TOGETHER];
    float highest = peak[t];
#pragma unroll
    for (uint n = 0; n < TOGETHER; ++n) {
      float dot = 0.0f;
#pragma unroll
      for (uint i = 0; i < PER_LANE; ++i) {
        dot += query[t][i] * static_cast<float>(key[n].values[i]);
      }
      dot = simd_sum(dot);
      scores[n] = start + n + (TOKENS - t) <= length ? dot : -INFINITY;
      highest = metal::max(highest, scores[n]);
    }
    const float fade = metal::precise::exp(peak[t] - highest);
    peak[t] = highest;
    mass[t] *= fade;
#pragma unroll
    for (uint n = 0; n < TOGETHER; ++n) {
      const float weight = metal::precise::exp(scores[n] - highest);
      mass[t] += weight;
#pragma unroll
      for (uint i = 0; i < PER_LANE; ++i) {
        sum[t][i] = sum[t][i] * (n == 0 ? fade : 1.0f) +
                    weight * static_cast<float>(value[n].values[i]);
      }
    }
  }
}

#pragma unroll
for (uint t = 0; t < TOKENS; ++t) {
  const size_t at = (row + t) * parts + part;
  qn_pack<float, PER_LANE> result;
#pragma unroll
  for (uint i = 0; i < PER_LANE; ++i) {
    result.values[i] = sum[t][i];
  }
  reinterpret_cast<device qn_pack<float, PER_LANE>*>(sums)[at * 32 + lane] = result;
  if (lane == 0) {
    peaks[at] = mass[t] == 0.0f ? -INFINITY : peak[t];
    masses[at] = mass[t];
  }
}
