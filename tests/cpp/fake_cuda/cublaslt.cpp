// cuBLASLt's float32 product, with matrices stored by columns.

#include <algorithm>
#include <bit>
#include <cstring>

#include "fake_cuda/machine.hpp"
#include "library/cublaslt_api.hpp"

namespace ingot::fake {
namespace {

namespace lt = library::lt;

/// Any of the library's descriptions.
struct Description {
  std::array<std::int64_t, 16> attributes{};
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t leading = 0;

  [[nodiscard]] std::int64_t index(std::int64_t batch, std::int64_t row, std::int64_t column, bool transposed) const {
    return (batch * attributes[lt::kLayoutBatchStride]) +
           (transposed ? column + (row * leading) : row + (column * leading));
  }
};

int make(void** handle, const Description& description = {}) {
  *handle = new Description(description);
  return 0;
}

int discard(const Description* description) {
  delete description;
  return 0;
}

int set(Description* description, int attribute, const void* value, std::size_t bytes) {
  std::memcpy(&description->attributes.at(static_cast<std::size_t>(attribute)), value, bytes);
  return 0;
}

} // namespace

FAKE_API cublasLtCreate(void** handle) {
  return enter(__func__, [&] { return *handle = &machine(), 0; });
}
FAKE_API cublasLtMatmulDescCreate(void** handle, int /*compute*/, int /*scale*/) { return make(handle); }
FAKE_API cublasLtMatmulPreferenceCreate(void** handle) { return make(handle); }
FAKE_API cublasLtMatmulDescDestroy(const Description* d) { return discard(d); }
FAKE_API cublasLtMatmulPreferenceDestroy(const Description* d) { return discard(d); }
FAKE_API cublasLtMatrixLayoutDestroy(const Description* d) { return discard(d); }
FAKE_API cublasLtMatmulDescSetAttribute(Description* d, int a, const void* v, std::size_t n) { return set(d, a, v, n); }
FAKE_API cublasLtMatmulPreferenceSetAttribute(Description* d, int a, const void* v, std::size_t n) {
  return set(d, a, v, n);
}
FAKE_API cublasLtMatrixLayoutSetAttribute(Description* d, int a, const void* v, std::size_t n) {
  return set(d, a, v, n);
}

FAKE_API cublasLtMatrixLayoutCreate(void** handle, int type, std::int64_t rows, std::int64_t columns,
                                    std::int64_t leading) {
  return type == lt::kFloat32 && leading >= rows ? make(handle, {{}, rows, columns, leading}) : kInvalidValue;
}

FAKE_API cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*desc*/, void* /*a*/, void* /*b*/, void* /*c*/,
                                        void* /*d*/, void* /*preference*/, int /*wanted*/, void* /*results*/,
                                        int* found) {
  return enter(__func__, [&] { return *found = 1, 0; });
}

FAKE_API cublasLtMatmul(void* /*handle*/, const Description* desc, const float* alpha, const float* a,
                        const Description* a_layout, const float* b, const Description* b_layout, const float* beta,
                        const float* c, const Description* c_layout, float* d, const Description* d_layout,
                        const void* /*algorithm*/, void* workspace, std::size_t workspace_bytes, void* stream) {
  const auto multiply = [=, options = desc->attributes, alpha = *alpha, beta = *beta, la = *a_layout, lb = *b_layout,
                         lc = *c_layout, ld = *d_layout] {
    const bool turn_a = options[lt::kDescTransposeA] != 0;
    const bool turn_b = options[lt::kDescTransposeB] != 0;
    const std::int64_t count = std::max<std::int64_t>(ld.attributes[lt::kLayoutBatchCount], 1) * ld.rows * ld.columns;
    std::memset(workspace, 0xee, workspace_bytes);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t batch = i / ld.rows / ld.columns;
      const std::int64_t row = i % ld.rows;
      const std::int64_t column = i / ld.rows % ld.columns;
      float sum = 0;
      for (std::int64_t k = 0; k < (turn_a ? la.rows : la.columns); ++k) {
        sum += alpha * a[la.index(batch, row, k, turn_a)] * b[lb.index(batch, k, column, turn_b)];
      }
      sum += beta != 0 ? beta * c[lc.index(batch, row, column, false)] : 0;
      sum += (options[lt::kDescEpilogue] & lt::kEpilogueBias) != 0
                 ? std::bit_cast<float*>(options[lt::kDescBiasPointer])[row]
                 : 0;
      d[ld.index(batch, row, column, false)] =
          (options[lt::kDescEpilogue] & lt::kEpilogueRelu) != 0 ? std::max(sum, 0.0F) : sum;
    }
  };
  return enter(__func__, [&] { return machine().stream(stream).enqueue(multiply), 0; });
}

} // namespace ingot::fake
