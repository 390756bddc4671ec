// The previous block's write, each stream's RMS norm, and the next gates. One threadgroup per row.

constexpr uint THREADS = 256;
constexpr uint PER_THREAD = (HIDDEN + THREADS - 1) / THREADS;

// For each stream, its sum of squares; then for each gate, its product.
threadgroup float partial[2 * COUNT][THREADS / 32];

const size_t row = threadgroup_position_in_grid.x;
const uint worker = thread_position_in_threadgroup.x;

float dots[COUNT] = {};
#pragma unroll 1
for (uint stream = 0; stream < COUNT; ++stream) {
  const size_t start = (row * COUNT + stream) * HIDDEN;
  const float gate = gates[row * COUNT + stream];
  float totals[PER_THREAD] = {};
  float squares = 0.0f;
#pragma unroll
  for (uint i = 0; i < PER_THREAD; ++i) {
    const uint column = i * THREADS + worker;
    if (column < HIDDEN) {
      totals[i] = static_cast<float>(streams[start + column]) +
                  gate * static_cast<float>(update[row * HIDDEN + column]);
    }
    squares += totals[i] * totals[i];
  }
  squares = simd_sum(squares);
  if (thread_index_in_simdgroup == 0) {
    partial[stream][simdgroup_index_in_threadgroup] = squares;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  squares = 0.0f;
  for (uint group = 0; group < THREADS / 32; ++group) {
    squares += partial[stream][group];
  }

  const float scale = metal::precise::rsqrt(squares / float(HIDDEN) + EPS);
#pragma unroll
  for (uint i = 0; i < PER_THREAD; ++i) {
    const uint column = i * THREADS + worker;
    if (column < HIDDEN) {
      const float value = totals[i] * scale * gain[stream * HIDDEN + column];
#pragma unroll
      for (uint o = 0; o < COUNT; ++o) {
        dots[o] += value * static_cast<float>(inject[(o * COUNT + stream) * HIDDEN + column]);
      }
      written[start + column] = static_cast<T>(totals[i]);
      normed[start + column] = static_cast<T>(value);
    }
  }
}

#pragma unroll
for (uint o = 0; o < COUNT; ++o) {
  const float sum = simd_sum(dots[o]);
  if (thread_index_in_simdgroup == 0) {
    partial[COUNT + o][simdgroup_index_in_threadgroup] = sum;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (worker < COUNT) {
  float sum = 0.0f;
  for (uint group = 0; group < THREADS / 32; ++group) {
    sum += partial[COUNT + worker][group];
  }
  next_gates[row * COUNT + worker] = 2.0f * qn_sigmoid(sum / float(COUNT));
}
