// Splits a merged projection into heads. Queries and keys get an RMS norm if NORMED, and then RoPE.
// One SIMD group per token and head; the heads are the queries', the keys', then the values'.
// If BITS is not 0, keys and values are quantized as MLX does it and packed for the cache.

constexpr uint GATES = GATED ? HQ : 0;
constexpr uint PER_LANE = (DIM + 31) / 32;

const uint tokens = uint(projected_shape[1]);
const uint width = uint(projected_shape[2]);
const size_t row = threadgroup_position_in_grid.x;
const size_t batch = threadgroup_position_in_grid.x / tokens;
const uint token = threadgroup_position_in_grid.x % tokens;
const uint slot = thread_position_in_grid.y;
const uint lane = thread_index_in_simdgroup;

const bool is_query = slot < HQ;
const bool is_value = slot >= HQ + HKV;
// If GATED, each query head is followed by its output gate.
const size_t start = row * width + (is_query ? (GATED ? 2 : 1) * slot : GATES + slot) * DIM;
const size_t stored = (batch * 2 * HKV + (slot - HQ)) * tokens + token;  // Of a key or value.
const uint gain = is_query ? 0 : DIM;

float values[PER_LANE];
float squares = 0.0f;
#pragma unroll
for (uint i = 0; i < PER_LANE; ++i) {
  const uint column = i * 32 + lane;
  values[i] = column < DIM ? static_cast<float>(projected[start + column]) : 0.0f;
  squares += values[i] * values[i];
}
const float scale = NORMED ? metal::precise::rsqrt(simd_sum(squares) / float(DIM) + EPS) : 1.0f;

#pragma unroll
for (uint i = 0; i < PER_LANE; ++i) {
  const uint column = i * 32 + lane;
  if (column < DIM) {
    float result = is_value ? values[i] : values[i] * scale * gains[gain + column];
    if (!is_value && column < 2 * PAIRS) {
      const uint other = column < PAIRS ? column + PAIRS : column - PAIRS;
      const float partner =
          static_cast<float>(projected[start + other]) * scale * gains[gain + other];
      const float angle = angles[row * PAIRS + column % PAIRS];
      result = MAGNITUDE * (result * metal::precise::cos(angle) +
                            (column < PAIRS ? -partner : partner) * metal::precise::sin(angle));
    }
    const T rounded = static_cast<T>(result);
    values[i] = static_cast<float>(rounded);
    if (is_query) {
      queries[((batch * HQ + slot) * tokens + token) * DIM + column] = rounded;
    } else if (BITS == 0) {
      reinterpret_cast<device T*>(keys_values)[stored * DIM + column] = rounded;
    }
  }
}

if (BITS != 0 && !is_query) {
  constexpr uint SHARE = GROUP / 32;  // A lane's values in one group: 1 or 2.
  constexpr uint LEVEL_BYTES = DIM * BITS / 8;
  constexpr float TOP = float((1 << BITS) - 1);
  const auto bytes = reinterpret_cast<device unsigned char*>(keys_values) +
                     stored * (LEVEL_BYTES + DIM / GROUP * 2 * sizeof(T));
#pragma unroll
  for (uint group = 0; group < DIM / GROUP; ++group) {
    const float one = values[group * SHARE];
    const float other = values[group * SHARE + SHARE - 1];
    const float low = simd_min(metal::min(one, other));
    const float high = simd_max(metal::max(one, other));
    // Level 0 is the end that is farther from zero, and the step is stretched to make zero a level.
    const float edge = -low > high ? low : high;
    const float size = metal::max((high - low) / TOP, 1e-7f);
    const float to_zero = float(uint(metal::min(metal::max(-low, high) / size, 1e9f) + 0.5f));
    const float step = to_zero == 0.0f ? size : -edge / to_zero;
    const float offset = to_zero == 0.0f ? 0.0f : edge;
#pragma unroll
    for (uint i = group * SHARE; i < (group + 1) * SHARE; ++i) {
      uint level = uint(metal::min(metal::max((values[i] - offset) / step, 0.0f), TOP) + 0.5f);
      if (BITS == 4) {
        level |= simd_shuffle_xor(level, ushort(1)) << 4;
      }
      if (lane * BITS % 8 == 0) {
        bytes[(i * 32 + lane) * BITS / 8] = static_cast<unsigned char>(level);
      }
    }
    if (lane < 2) {
      reinterpret_cast<device T*>(bytes + LEVEL_BYTES)[2 * group + lane] =
          static_cast<T>(lane == 0 ? step : offset);
    }
  }
}
