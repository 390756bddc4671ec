// Causal attention for a few tokens of up to SLOTS sequences, each over its own KV buffer, in 8 x 8
// SIMD-group matrices. A threadgroup takes one part of one KV head's context, for TILES tiles of
// eight of the queries that share that head. Each of its SIMD groups owns SLICE of the features, so
// a key or value is read once and the sums fit in registers. Queries are the matrices' columns.
// If BITS is not 0, a position holds its levels, and then a scale and an offset for each slice.
//
// If SPARSE, a threadgroup takes only one token's queries. Their context is the `kept` blocks of
// SPAN positions that were chosen for the token, followed by its unfinished block.

constexpr uint SLICES = DIM / SLICE;
constexpr uint RUN = SLICE / 8;  // Neighbouring features that a lane reads at once.
constexpr uint BLOCKS = STEP / 8;
constexpr uint WORDS = BITS ? DIM * BITS / 32 + SLICES * sizeof(T) / 2 : DIM * sizeof(T) / 4;
constexpr uint TOGETHER = RUN * BITS == 64 && WORDS % 2 == 0 ? 2 : 1;  // Words in an aligned read.
typedef qn_pack<T, RUN> Run;
typedef qn_pack<T, 2> Affine;
typedef qn_pack<uint, TOGETHER> Levels;

// Steps alternate between the two halves, so that each needs only one barrier.
threadgroup float shares[2][SLICES][TILES * BLOCKS * 2][32];

const uint lane = thread_index_in_simdgroup;
const uint slice = simdgroup_index_in_threadgroup;
const uint row = QN_MATRIX_ROW(lane);
const uint column = QN_MATRIX_COLUMN(lane);
const uint part = threadgroup_position_in_grid.y;
const uint batch = threadgroup_position_in_grid.z / HKV;
const uint head = threadgroup_position_in_grid.z % HKV;
const uint parts = numbers[0];
const uint tokens = SPARSE ? 1 : numbers[1];  // That share a threadgroup.
const uint apart = SPARSE ? numbers[1] : 1;  // Tokens that do not.
const uint token = threadgroup_position_in_grid.x % apart;
const uint kept = numbers[2];
const uint seen = numbers[2 * batch + 3] - apart + token + 1;
const uint skipped = SPARSE ? (metal::max(seen / SPAN, kept) - kept) * SPAN : 0;
const uint length = seen - skipped;
const size_t capacity = numbers[2 * batch + 4];
const auto keys = reinterpret_cast<const device uint*>(BUFFER_OF(batch)) + head * capacity * WORDS;
const auto values = keys + HKV * capacity * WORDS;
const uint count = HQ / HKV * tokens;  // Of this KV head's queries.
const uint first = threadgroup_position_in_grid.x / apart * TILES * 8;
const size_t before = size_t(threadgroup_position_in_grid.z) * count;

simdgroup_matrix<T, 8, 8> query[TILES][RUN];
simdgroup_matrix<float, 8, 8> sum[TILES][RUN];
uint visible[TILES][2];
float peak[TILES][2];
float mass[TILES][2] = {};
#pragma unroll
for (uint t = 0; t < TILES; ++t) {
  size_t at[2];
#pragma unroll
  for (uint e = 0; e < 2; ++e) {
    const uint index = metal::min(first + t * 8 + column + e, count - 1);
    at[e] = ((before + index) * apart + token) * DIM + slice * SLICE + row / 2 * RUN + row % 2;
    visible[t][e] = length - tokens + index % tokens + 1;
    peak[t][e] = -1e30f;  // Finite, so that a part with nothing to see has no weight, and no NaN.
  }
#pragma unroll
  for (uint i = 0; i < RUN; ++i) {
    // The features are in the order in which the lanes read a key's.
    const uint feature = 2 * i / RUN * 4 * RUN + 2 * i % RUN;
    query[t][i] = qn_matrix<T>(queries[at[0] + feature], queries[at[1] + feature]);
    sum[t][i] = qn_matrix<float>(0.0f, 0.0f);
  }
}

uint side = 0;
#pragma unroll 1
for (uint start = part * STEP; start < length; start += parts * STEP) {
  // Of each block of eight positions, a lane reads two runs of one key, and one run of two values.
  Run runs[BLOCKS][4];
#pragma unroll
  for (uint n = 0; n < BLOCKS * 4; ++n) {
    const bool is_key = n % 4 < 2;
    uint position = metal::min(start + n / 4 * 8 + (is_key ? row : column + n % 2), length - 1);
    if (SPARSE) {
      const uint rank = metal::min(position / SPAN, kept - 1);
      const uint block = CHOSEN((size_t(batch) * apart + token) * kept + rank);
      position = position < kept * SPAN ? block * SPAN + position % SPAN : position + skipped;
    }
    const uint run = slice * 8 + (is_key ? n % 2 * 4 + column / 2 : row);
    const auto stored = (is_key ? keys : values) + size_t(position) * WORDS;
    if (BITS == 0) {
      runs[n / 4][n % 4] = reinterpret_cast<const device Run*>(stored)[run];
    } else {
      const Affine affine = reinterpret_cast<const device Affine*>(stored + DIM * BITS / 32)[slice];
      const auto source = reinterpret_cast<const device Levels*>(stored + run * RUN * BITS / 32);
#pragma unroll
      for (uint i = 0; i < RUN; ++i) {
        const Levels levels = source[i * BITS / 32 / TOGETHER];
        const uint word = levels.values[i * BITS / 32 % TOGETHER];
        const uint level = word >> (run * RUN + i) * BITS % 32 & ((1u << BITS) - 1);
        // In the mantissa of 2^23, a level becomes a float faster than by a conversion.
        const float steps = as_type<float>(level | 0x4b000000u) - 8388608.0f;
        runs[n / 4][n % 4].values[i] = static_cast<T>(
            steps * static_cast<float>(affine.values[0]) + static_cast<float>(affine.values[1]));
      }
    }
  }

#pragma unroll
  for (uint t = 0; t < TILES; ++t) {
    if (t == 0 || first + t * 8 < count) {
#pragma unroll
      for (uint b = 0; b < BLOCKS; ++b) {
        simdgroup_matrix<float, 8, 8> dots = qn_matrix<float>(0.0f, 0.0f);
#pragma unroll
        for (uint i = 0; i < RUN; ++i) {
          const Run run = runs[b][2 * i / RUN];
          simdgroup_matrix<T, 8, 8> key =
              qn_matrix<T>(run.values[2 * i % RUN], run.values[2 * i % RUN + 1]);
          simdgroup_multiply_accumulate(dots, key, query[t][i], dots);
        }
        shares[side][slice][(t * BLOCKS + b) * 2][lane] = dots.thread_elements()[0];
        shares[side][slice][(t * BLOCKS + b) * 2 + 1][lane] = dots.thread_elements()[1];
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

#pragma unroll
  for (uint t = 0; t < TILES; ++t) {
    if (t == 0 || first + t * 8 < count) {
      float weights[BLOCKS][2];
#pragma unroll
      for (uint e = 0; e < 2; ++e) {
        float highest = peak[t][e];
#pragma unroll
        for (uint b = 0; b < BLOCKS; ++b) {
          float score = 0.0f;
#pragma unroll
          for (uint s = 0; s < SLICES; ++s) {
            score += shares[side][s][(t * BLOCKS + b) * 2 + e][lane];
          }
          weights[b][e] = start + b * 8 + row < visible[t][e] ? score * SCALE : -INFINITY;
          highest = metal::max(highest, weights[b][e]);
        }
#pragma unroll
        for (uint bit = 0; bit < 5; ++bit) {
          if (QN_MATRIX_ROW(1u << bit) != 0) {  // The lanes that hold the rest of this column.
            highest = metal::max(highest, simd_shuffle_xor(highest, ushort(1u << bit)));
          }
        }
        if (highest > peak[t][e]) {
          const float fade = metal::precise::exp(peak[t][e] - highest);
          peak[t][e] = highest;
          mass[t][e] *= fade;
#pragma unroll
          for (uint i = 0; i < RUN; ++i) {
            sum[t][i].thread_elements()[e] *= fade;
          }
        }
#pragma unroll
        for (uint b = 0; b < BLOCKS; ++b) {
          weights[b][e] = metal::precise::exp(weights[b][e] - highest);
          mass[t][e] += weights[b][e];
        }
      }
#pragma unroll
      for (uint b = 0; b < BLOCKS; ++b) {
        simdgroup_matrix<T, 8, 8> weight =
            qn_matrix<T>(static_cast<T>(weights[b][0]), static_cast<T>(weights[b][1]));
#pragma unroll
        for (uint i = 0; i < RUN; ++i) {
          simdgroup_matrix<T, 8, 8> value =
              qn_matrix<T>(runs[b][2].values[i], runs[b][3].values[i]);
          simdgroup_multiply_accumulate(sum[t][i], value, weight, sum[t][i]);
        }
      }
    }
  }
  side = 1 - side;
}

#pragma unroll
for (uint n = 0; n < TILES * 2; ++n) {
  float total = mass[n / 2][n % 2];
#pragma unroll
  for (uint bit = 0; bit < 5; ++bit) {
    if (QN_MATRIX_ROW(1u << bit) != 0) {
      total += simd_shuffle_xor(total, ushort(1u << bit));
    }
  }
  const uint index = first + n / 2 * 8 + column + n % 2;
  if (index < count) {
    const size_t at = ((before + index) * apart + token) * parts + part;
    const float scale = total == 0.0f ? 0.0f : 1.0f / total;
    qn_pack<float, RUN> mean;
#pragma unroll
    for (uint i = 0; i < RUN; ++i) {
      mean.values[i] = scale * sum[n / 2][i].thread_elements()[n % 2];
    }
    reinterpret_cast<device qn_pack<float, RUN>*>(means)[(at * SLICES + slice) * 8 + row] = mean;
    if (slice == 0 && row == 0) {
      log_masses[at] = total == 0.0f ? -INFINITY : peak[n / 2][n % 2] + metal::precise::log(total);
    }
  }
}
