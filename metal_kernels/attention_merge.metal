// Joins the parts of `attention_parts`. One threadgroup per sequence, head and token.

constexpr uint PER_LANE = PARTS / 32;

threadgroup float shares[PARTS];

const size_t row = threadgroup_position_in_grid.x;
const uint lane = thread_index_in_simdgroup;

if (simdgroup_index_in_threadgroup == 0) {
  float weights[PER_LANE];
  float highest = -INFINITY;
#pragma unroll
  for (uint i = 0; i < PER_LANE; ++i) {
    weights[i] = peaks[row * PARTS + i * 32 + lane];
    highest = metal::max(highest, weights[i]);
  }
  highest = simd_max(highest);
  float total = 0.0f;
#pragma unroll
  for (uint i = 0; i < PER_LANE; ++i) {
    weights[i] = metal::precise::exp(weights[i] - highest);
    total += weights[i] * masses[row * PARTS + i * 32 + lane];
  }
  total = simd_sum(total);
#pragma unroll
  for (uint i = 0; i < PER_LANE; ++i) {
    shares[i * 32 + lane] = weights[i] / total;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const uint column = thread_position_in_threadgroup.x;
float sum = 0.0f;
#pragma unroll 16
for (uint part = 0; part < PARTS; ++part) {
  sum += shares[part] * sums[(row * PARTS + part) * DIM + column];
}
const size_t batch = row / (HQ * TOKENS);
attended[((batch * TOKENS + row % TOKENS) * HQ + row / TOKENS % HQ) * DIM + column] =
    static_cast<T>(sum);
