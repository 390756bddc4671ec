// The RMS norm of each head's readout, times its gate. One SIMD group per token and head.

constexpr uint Z = 2 * HK * DK + HV * DV;

const size_t row = threadgroup_position_in_grid.x;
const uint head = thread_position_in_grid.y;
const uint lane = thread_index_in_simdgroup;
const size_t start = (row * HV + head) * DV;

float values[DV / 32];
float squares = 0.0f;
#pragma unroll
for (uint i = 0; i < DV / 32; ++i) {
  values[i] = static_cast<float>(readout[start + i * 32 + lane]);
  squares += values[i] * values[i];
}

const float scale = metal::precise::rsqrt(simd_sum(squares) / float(DV) + EPS);
#pragma unroll
for (uint i = 0; i < DV / 32; ++i) {
  const uint column = i * 32 + lane;
  const float z = static_cast<float>(projected[row * WIDTH + Z + head * DV + column]);
  gated[start + column] =
      static_cast<T>(values[i] * scale * gain[column] * qn_gate<SIGMOID>(z));
}
