// Helpers placed before every kernel. The prefix keeps them clear of MLX's own.

METAL_FUNC float qn_sigmoid(float x) {
  return 1.0f / (1.0f + metal::precise::exp(-x));
}

METAL_FUNC float qn_silu(float x) {
  return x * qn_sigmoid(x);
}

// GatedDeltaNet's output gate.
template <bool SIGMOID>
METAL_FUNC float qn_gate(float z) {
  return SIGMOID ? qn_sigmoid(z) : qn_silu(z);
}

// Slow heads need log(1 + small) to full precision, and MLX's log1p uses the fast logarithm.
METAL_FUNC float qn_softplus(float x) {
  const float tail = metal::precise::exp(x > 0.0f ? -x : x);
  const float rounded = 1.0f + tail;
  const float logarithm =
      rounded == 1.0f ? tail : metal::precise::log(rounded) * (tail / (rounded - 1.0f));
  return (x > 0.0f ? x : 0.0f) + logarithm;
}

// The share of the recurrent state that survives one token.
METAL_FUNC float qn_decay(float rate, float step) {
  return metal::precise::exp(-rate * qn_softplus(step));
}

// The factor that gives a query or key unit length. The model fixes this epsilon.
METAL_FUNC float qn_unit_scale(float squares) {
  return metal::precise::rsqrt(squares + 1e-6f);
}

// The sum over each run of eight lanes.
METAL_FUNC float qn_sum_of_eight(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  x += simd_shuffle_xor(x, ushort(2));
  return x + simd_shuffle_xor(x, ushort(4));
}

// Whether a value comes before another in a ranking, where the lower place wins a tie.
METAL_FUNC bool qn_outranks(float value, uint place, float other, uint other_place) {
  return value > other || (value == other && place < other_place);
}

// Neighbouring elements, for reading in one access.
template <typename T, uint COUNT>
struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) qn_pack {
  T values[COUNT];
};

// A lane holds two neighbours in one row of a SIMD-group matrix. Which two is up to the GPU: these
// are Apple's, which MLX's own matmuls rely on as well.
#ifndef QN_MATRIX_ROW
#define QN_MATRIX_ROW(lane) ((lane) / 16 * 4 + (lane) / 2 % 4)
#define QN_MATRIX_COLUMN(lane) ((lane) / 8 % 2 * 4 + (lane) % 2 * 2)
#endif

template <typename T>
METAL_FUNC simdgroup_matrix<T, 8, 8> qn_matrix(T left, T right) {
  simdgroup_matrix<T, 8, 8> result;
  result.thread_elements()[0] = left;
  result.thread_elements()[1] = right;
  return result;
}

// The first or the second of the 16-bit floats in a word.
template <typename T>
METAL_FUNC T qn_half_of(uint word, uint which) {
  return as_type<T>(ushort(word >> 16 * which));
}
