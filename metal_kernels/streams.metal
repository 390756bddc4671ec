// Helpers placed before the stream mixer's kernels, which read runs of eight neighbours.

template <typename T>
METAL_FUNC qn_pack<float, 8> qn_run(const device T* source, size_t run) {
  const qn_pack<T, 8> stored = reinterpret_cast<const device qn_pack<T, 8>*>(source)[run];
  qn_pack<float, 8> result;
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    result.values[i] = static_cast<float>(stored.values[i]);
  }
  return result;
}

// A run of a matrix in MLX's affine quantization, or of a plain one if BITS is 0.
template <typename T, uint BITS, uint GROUP, typename Stored>
METAL_FUNC qn_pack<float, 8> qn_weights(const device Stored* packed, const device T* scales,
                                        const device T* offsets, size_t run) {
  if (BITS == 0) {
    return qn_run(reinterpret_cast<const device T*>(packed), run);
  }
  typedef qn_pack<uint, BITS == 8 ? 2 : 1> Words;
  const auto bytes = reinterpret_cast<const device unsigned char*>(packed) + run * BITS;
  Words words = {};
  if (BITS % 4 == 0) {
    words = reinterpret_cast<const device Words*>(packed)[run];
  }
  const float scale = static_cast<float>(scales[run / (GROUP / 8)]);
  const float offset = static_cast<float>(offsets[run / (GROUP / 8)]);
  qn_pack<float, 8> result;
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    const uint bit = i * BITS;
    const uint shifted =
        BITS % 4 == 0 ? words.values[BITS == 8 ? i / 4 : 0] >> bit % 32
                      : (uint(bytes[bit / 8]) | uint(bytes[(bit + BITS - 1) / 8]) << 8) >> bit % 8;
    // In the mantissa of 2^23, a level becomes a float faster than by a conversion.
    const float level = as_type<float>((shifted & ((1u << BITS) - 1)) | 0x4b000000u) - 8388608.0f;
    result.values[i] = level * scale + offset;
  }
  return result;
}

METAL_FUNC float qn_dot(qn_pack<float, 8> left, qn_pack<float, 8> right, float sum) {
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    sum += left.values[i] * right.values[i];
  }
  return sum;
}
