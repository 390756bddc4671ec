// Up to ROWS rows of x times a quantized matrix's transpose, reading each weight once for all rows.
// A lane takes a run of TAKE packed words at a time, from each of OUTPUTS rows of the matrix.
// SPLIT SIMD groups share those rows, so that a matrix with few long rows still fills the GPU.

constexpr uint GROUPS = 4;  // SIMD groups in a threadgroup.
constexpr uint SPLIT = 2;
constexpr uint PER_WORD = 32 / BITS;
constexpr uint RUNS = WIDTH / PER_WORD / TAKE;
constexpr uint SCALES = WIDTH / GROUP;
constexpr uint EXPONENT = 0xffu << 23;  // A float's exponent bits.

threadgroup float partial[GROUPS][OUTPUTS * ROWS];

const uint lane = thread_index_in_simdgroup;
const uint group = simdgroup_index_in_threadgroup;
const uint rows = ROWS <= 2 ? ROWS : numbers[0];  // Spare rows repeat the last.
const size_t first = size_t(thread_position_in_grid.x / (32 * SPLIT)) * OUTPUTS;
const auto inputs = reinterpret_cast<const device qn_pack<T, PER_WORD>*>(x);
const auto runs = reinterpret_cast<const device qn_pack<uint, TAKE>*>(packed) + first * RUNS;

float sums[OUTPUTS][ROWS] = {};
#pragma unroll 1
for (uint run = group % SPLIT * 32 + lane; run < RUNS; run += 32 * SPLIT) {
  // The weights are loaded first, because they miss the GPU's cache and take longest.
  uint words[OUTPUTS][TAKE];
  float scale[OUTPUTS];
  float offset[OUTPUTS];
#pragma unroll
  for (uint o = 0; o < OUTPUTS; ++o) {
    const qn_pack<uint, TAKE> pack = runs[o * RUNS + run];
#pragma unroll
    for (uint w = 0; w < TAKE; ++w) {
      words[o][w] = pack.values[w];
    }
    const size_t cell = (first + o) * SCALES + run / (RUNS / SCALES);
    scale[o] = static_cast<float>(scales[cell]);
    offset[o] = static_cast<float>(offsets[cell]);
  }
#pragma unroll
  for (uint w = 0; w < TAKE; ++w) {
    float values[ROWS][PER_WORD];
#pragma unroll
    for (uint r = 0; r < ROWS; ++r) {
      const qn_pack<T, PER_WORD> pack = inputs[(metal::min(r, rows - 1) * RUNS + run) * TAKE + w];
#pragma unroll
      for (uint i = 0; i < PER_WORD; ++i) {
        values[r][i] = static_cast<float>(pack.values[i]);
      }
    }
#pragma unroll
    for (uint o = 0; o < OUTPUTS; ++o) {
      const uint halves[2] = {words[o][w] | EXPONENT, words[o][w] >> 16 | EXPONENT};
#pragma unroll
      for (uint i = 0; i < PER_WORD; ++i) {
        const float level = qn_level<BITS>(halves[i * BITS / 16], i * BITS % 16);
        const float weight = level * scale[o] + offset[o];
#pragma unroll
        for (uint r = 0; r < ROWS; ++r) {
          sums[o][r] += weight * values[r][i];
        }
      }
    }
  }
}

#pragma unroll
for (uint i = 0; i < OUTPUTS * ROWS; ++i) {
  const float sum = simd_sum(sums[i / ROWS][i % ROWS]);
  if (lane == 0) {
    partial[group][i] = sum;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (group % SPLIT == 0 && lane < OUTPUTS * ROWS && lane % ROWS < rows) {
  float total = 0.0f;
#pragma unroll
  for (uint part = 0; part < SPLIT; ++part) {
    total += partial[group + part][lane];
  }
  y[size_t(lane % ROWS) * packed_shape[0] + first + lane / ROWS] = static_cast<T>(total);
}
