#pragma once

// The part of NCCL that Ingot calls, from version 2.18 on. A test compares it with nccl.h.

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>

namespace ingot::library::nccl {

inline constexpr int kOldestVersion = 21800;

inline constexpr int kSuccess = 0;
inline constexpr int kInProgress = 7;

inline constexpr int kInt8 = 0;
inline constexpr int kUint8 = 1;
inline constexpr int kInt32 = 2;
inline constexpr int kUint32 = 3;
inline constexpr int kInt64 = 4;
inline constexpr int kUint64 = 5;
inline constexpr int kFloat16 = 6;
inline constexpr int kFloat32 = 7;
inline constexpr int kFloat64 = 8;
inline constexpr int kBFloat16 = 9;

inline constexpr int kSum = 0;
inline constexpr int kProduct = 1;
inline constexpr int kMax = 2;
inline constexpr int kMin = 3;
inline constexpr int kAverage = 4;

inline constexpr int kScalarOnDevice = 0;
inline constexpr int kScalarOnHost = 1;

struct UniqueId {
  std::array<char, 128> bytes{};
};

/// As version 2.17 had it. Later ones read `size` bytes, and take their defaults for the rest.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = INT_MIN;
  int cluster_size = INT_MIN;
  int min_blocks = INT_MIN;
  int max_blocks = INT_MIN;
  const char* network = nullptr;
};

// Our name, NCCL's symbol, and the parameters. Each returns an ncclResult_t.
// clang-format off
#define INGOT_NCCL_FUNCTIONS(X)                                                                                        \
  X(version, ncclGetVersion, (int*))                                                                                   \
  X(unique_id, ncclGetUniqueId, (UniqueId*))                                                                           \
  X(init, ncclCommInitRankConfig, (void**, int, UniqueId, int, Config*))                                               \
  X(finalize, ncclCommFinalize, (void*))                                                                               \
  X(destroy, ncclCommDestroy, (void*))                                                                                 \
  X(abort, ncclCommAbort, (void*))                                                                                     \
  X(state, ncclCommGetAsyncError, (void*, int*))                                                                       \
  X(count, ncclCommCount, (void*, int*))                                                                               \
  X(rank, ncclCommUserRank, (void*, int*))                                                                             \
  X(device, ncclCommCuDevice, (void*, int*))                                                                           \
  X(premul_create, ncclRedOpCreatePreMulSum, (int*, void*, int, int, void*))                                           \
  X(premul_destroy, ncclRedOpDestroy, (int, void*))                                                                    \
  X(group_start, ncclGroupStart, ())                                                                                   \
  X(group_end, ncclGroupEnd, ())                                                                                       \
  X(all_reduce, ncclAllReduce, (const void*, void*, std::size_t, int, int, void*, void*))                              \
  X(reduce, ncclReduce, (const void*, void*, std::size_t, int, int, int, void*, void*))                                \
  X(all_gather, ncclAllGather, (const void*, void*, std::size_t, int, void*, void*))                                   \
  X(reduce_scatter, ncclReduceScatter, (const void*, void*, std::size_t, int, int, void*, void*))                      \
  X(broadcast, ncclBroadcast, (const void*, void*, std::size_t, int, int, void*, void*))                               \
  X(send, ncclSend, (const void*, std::size_t, int, int, void*, void*))                                                \
  X(receive, ncclRecv, (void*, std::size_t, int, int, void*, void*))
// clang-format on

struct Api {
#define INGOT_MEMBER(name, symbol, parameters) int(*name) parameters = nullptr; // NOLINT(*-macro-parentheses)
  INGOT_NCCL_FUNCTIONS(INGOT_MEMBER)
#undef INGOT_MEMBER
  const char* (*error_string)(int) = nullptr;
  const char* (*last_error)(void*) = nullptr;
};

/// Opens libnccl.so.2 on first use. Throws Fault::device when it is missing or too old.
const Api& api();

} // namespace ingot::library::nccl
