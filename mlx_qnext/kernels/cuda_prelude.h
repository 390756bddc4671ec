// Metal's names in CUDA's terms, so that the kernels' own text runs on an NVIDIA GPU.

typedef unsigned int uint;
typedef unsigned short ushort;

#define METAL_FUNC inline
#define device
#define threadgroup __shared__
#define threadgroup_barrier(flags) __syncthreads()
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif

#define threadgroup_position_in_grid blockIdx
#define thread_position_in_threadgroup threadIdx
#define thread_position_in_grid                                                            \
  (uint3{blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y, \
         blockIdx.z * blockDim.z + threadIdx.z})
#define thread_index_in_threadgroup \
  ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x)
#define thread_index_in_simdgroup (thread_index_in_threadgroup % 32)
#define simdgroup_index_in_threadgroup (thread_index_in_threadgroup / 32)

template <typename To, typename From> METAL_FUNC To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

namespace metal {
template <typename T> METAL_FUNC T min(T a, T b) { return b < a ? b : a; }
template <typename T> METAL_FUNC T max(T a, T b) { return b > a ? b : a; }

namespace precise {
METAL_FUNC float exp(float x) { return ::expf(x); }
METAL_FUNC float log(float x) { return ::logf(x); }
METAL_FUNC float rsqrt(float x) { return ::rsqrtf(x); }
METAL_FUNC float cos(float x) { return ::cosf(x); }
METAL_FUNC float sin(float x) { return ::sinf(x); }
}  // namespace precise
}  // namespace metal

template <typename T> METAL_FUNC T simd_shuffle_xor(T x, int mask) {
  return __shfl_xor_sync(0xffffffffu, x, mask);
}

template <typename T> METAL_FUNC T simd_sum(T x) {
  for (int mask = 1; mask < 32; mask *= 2) x += simd_shuffle_xor(x, mask);
  return x;
}

template <typename T> METAL_FUNC T simd_max(T x) {
  for (int mask = 1; mask < 32; mask *= 2) x = metal::max(x, simd_shuffle_xor(x, mask));
  return x;
}

template <typename T> METAL_FUNC T simd_min(T x) {
  for (int mask = 1; mask < 32; mask *= 2) x = metal::min(x, simd_shuffle_xor(x, mask));
  return x;
}

METAL_FUNC uint simd_max(uint x) { return __reduce_max_sync(0xffffffffu, x); }
METAL_FUNC uint simd_min(uint x) { return __reduce_min_sync(0xffffffffu, x); }

// An 8 x 8 matrix is the upper half of the smallest that the tensor cores take.
#define QN_MATRIX_ROW(lane) ((lane) / 4)
#define QN_MATRIX_COLUMN(lane) ((lane) % 4 * 2)

template <typename T, int Rows, int Columns> struct simdgroup_matrix {
  T elements[2];
  float lower[2] = {};
  T* thread_elements() { return elements; }
  uint bits() const { return as_type<ushort>(elements[0]) | as_type<ushort>(elements[1]) << 16; }
};

#define MULTIPLY_ACCUMULATE(T, NAME)                                                             \
  METAL_FUNC void simdgroup_multiply_accumulate(                                                 \
      simdgroup_matrix<float, 8, 8>& d, const simdgroup_matrix<T, 8, 8>& a,                      \
      const simdgroup_matrix<T, 8, 8>& b, const simdgroup_matrix<float, 8, 8>& c) {              \
    uint by_column;                                                                              \
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(by_column) : "r"(b.bits()));      \
    asm("mma.sync.aligned.m16n8k8.row.col.f32." NAME "." NAME ".f32 "                            \
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"                                   \
        : "=f"(d.elements[0]), "=f"(d.elements[1]), "=f"(d.lower[0]), "=f"(d.lower[1])           \
        : "r"(a.bits()), "r"(0), "r"(by_column), "f"(c.elements[0]), "f"(c.elements[1]),         \
          "f"(c.lower[0]), "f"(c.lower[1]));                                                     \
  }
MULTIPLY_ACCUMULATE(__half, "f16")
MULTIPLY_ACCUMULATE(__nv_bfloat16, "bf16")

// The tensor cores would round float32 to ten bits.
METAL_FUNC void simdgroup_multiply_accumulate(
    simdgroup_matrix<float, 8, 8>& d, const simdgroup_matrix<float, 8, 8>& a,
    const simdgroup_matrix<float, 8, 8>& b, const simdgroup_matrix<float, 8, 8>& c) {
  const uint lane = thread_index_in_simdgroup;
  simdgroup_matrix<float, 8, 8> sum = c;
  for (uint k = 0; k < 8; ++k) {
    const float left = __shfl_sync(0xffffffffu, a.elements[k % 2], lane / 4 * 4 + k / 2);
    for (uint e = 0; e < 2; ++e) {
      sum.elements[e] += left * __shfl_sync(0xffffffffu, b.elements[e], k * 4 + lane % 4);
    }
  }
  d = sum;
}

// The tensor cores take a right-hand matrix by columns, and two left-hand ones at once.
#define QN_RIGHT_ROW(lane, element) (QN_MATRIX_COLUMN(lane) + (element))
#define QN_RIGHT_COLUMN(lane, element) QN_MATRIX_ROW(lane)

#define MULTIPLY(NAME)                                                                   \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." NAME "." NAME ".f32 "                      \
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                              \
      : "+f"(sums.values[0]), "+f"(sums.values[1]), "+f"(sums.values[2]), "+f"(sums.values[3]) \
      : "r"(upper), "r"(lower), "r"(right))
template <typename T> constexpr bool is_half = false;
template <> constexpr bool is_half<__half> = true;

template <typename T, typename Sums>
METAL_FUNC Sums qn_multiply(uint upper, uint lower, uint right, Sums sums) {
  if (is_half<T>) MULTIPLY("f16"); else MULTIPLY("bf16");
  return sums;
}

template <typename T, typename Sums> METAL_FUNC Sums qn_multiply(uint left, uint right, Sums sums) {
  struct { float values[4]; } both = {{sums.values[0], sums.values[1]}};
  both = qn_multiply<T>(left, left, right, both);
  return {{both.values[0], both.values[1]}};
}
