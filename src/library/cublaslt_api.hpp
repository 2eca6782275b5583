#pragma once

// The part of cuBLASLt that Ingot calls, declared here so that building needs no toolkit. A test compares it with
// cublasLt.h.

#include <array>
#include <cstddef>
#include <cstdint>

namespace ingot::library::lt {

inline constexpr int kFloat32 = 0;
inline constexpr int kFloat64 = 1;
inline constexpr int kFloat16 = 2;
inline constexpr int kBFloat16 = 14;

inline constexpr int kCompute32 = 68;
inline constexpr int kCompute64 = 70;
inline constexpr int kComputeTf32 = 77;

inline constexpr int kLayoutBatchCount = 5;
inline constexpr int kLayoutBatchStride = 6;

inline constexpr int kDescTransposeA = 3;
inline constexpr int kDescTransposeB = 4;
inline constexpr int kDescEpilogue = 7;
inline constexpr int kDescBiasPointer = 8;

inline constexpr std::uint32_t kEpilogueDefault = 1;
inline constexpr std::uint32_t kEpilogueRelu = 2;
inline constexpr std::uint32_t kEpilogueBias = 4;

inline constexpr int kPreferMaxWorkspace = 1;
inline constexpr int kPreferReductionSchemes = 3;
inline constexpr int kPreferAlignmentA = 5; ///< those of B, C and D follow
inline constexpr std::uint32_t kReduceInComputeType = 2;

struct Heuristic {
  std::array<std::uint64_t, 8> algorithm{};
  std::size_t workspace = 0;
  int status = 0;
  float waves = 0;
  std::array<int, 4> reserved{};
};

// Our name, the library's symbol, and the parameters. Each returns a status, which is 0 for success.
// clang-format off
#define INGOT_CUBLASLT_FUNCTIONS(X)                                                                                    \
  X(create, cublasLtCreate, (void**))                                                                                  \
  X(desc_create, cublasLtMatmulDescCreate, (void**, int, int))                                                         \
  X(desc_destroy, cublasLtMatmulDescDestroy, (void*))                                                                  \
  X(desc_set, cublasLtMatmulDescSetAttribute, (void*, int, const void*, std::size_t))                                  \
  X(layout_create, cublasLtMatrixLayoutCreate, (void**, int, std::uint64_t, std::uint64_t, std::int64_t))              \
  X(layout_destroy, cublasLtMatrixLayoutDestroy, (void*))                                                              \
  X(layout_set, cublasLtMatrixLayoutSetAttribute, (void*, int, const void*, std::size_t))                              \
  X(preference_create, cublasLtMatmulPreferenceCreate, (void**))                                                       \
  X(preference_destroy, cublasLtMatmulPreferenceDestroy, (void*))                                                      \
  X(preference_set, cublasLtMatmulPreferenceSetAttribute, (void*, int, const void*, std::size_t))                      \
  X(heuristic, cublasLtMatmulAlgoGetHeuristic, (void*, void*, void*, void*, void*, void*, void*, int, Heuristic*,      \
                                                int*))                                                                 \
  X(matmul, cublasLtMatmul, (void*, void*, const void*, const void*, void*, const void*, void*, const void*,           \
                             const void*, void*, void*, void*, const void*, void*, std::size_t, void*))
// clang-format on

struct Api {
#define INGOT_MEMBER(name, symbol, parameters) int(*name) parameters = nullptr;
  INGOT_CUBLASLT_FUNCTIONS(INGOT_MEMBER)
#undef INGOT_MEMBER
};

/// Opens the library on first use, and returns null when there is none. Thread-safe.
const Api* api();

} // namespace ingot::library::lt
