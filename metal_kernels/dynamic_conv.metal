// A causal convolution within a block of tokens. Each tap's weight is a learned one for the channel,
// plus one that the token chose for a GROUP of channels. One thread per element.

constexpr uint GROUPS = WIDTH / GROUP;

const size_t row = threadgroup_position_in_grid.x;
const uint token = threadgroup_position_in_grid.x % uint(x_shape[1]);
const uint column = threadgroup_position_in_grid.y * 256 + thread_position_in_threadgroup.x;
if (column >= WIDTH) {
  return;
}

float sum = 0.0f;
#pragma unroll
for (uint back = 0; back < TAPS; ++back) {
  if (back <= token) {
    const uint tap = SIDE * TAPS + back;
    const T chosen = dynamic[(row * 2 * TAPS + tap) * GROUPS + column / GROUP];
    const float weight = base[tap * WIDTH + column] + static_cast<float>(chosen);
    sum += weight * static_cast<float>(x[(row - back) * WIDTH + column]);
  }
}
y[row * WIDTH + column] = static_cast<T>(sum);
