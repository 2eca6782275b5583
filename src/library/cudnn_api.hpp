#pragma once

// The part of cuDNN 9's graph interface that Ingot calls, declared here so that building needs no toolkit. A test
// compares it with cudnn.h.

#include <cstddef>
#include <cstdint>

namespace ingot::library::dnn {

// Our name, the header's name after CUDNN_, and the value.
// clang-format off
#define INGOT_CUDNN_CONSTANTS(X)                                                                                       \
  X(kFloat, DATA_FLOAT, 0) X(kHalf, DATA_HALF, 2) X(kInt32, DATA_INT32, 4) X(kBFloat16, DATA_BFLOAT16, 9)              \
  X(kBoolean, DATA_BOOLEAN, 11)                                                                                        \
  X(kSum, REDUCE_TENSOR_ADD, 0) X(kMax, REDUCE_TENSOR_MAX, 3)                                                          \
  X(kAdd, POINTWISE_ADD, 0) X(kMul, POINTWISE_MUL, 1) X(kDiv, POINTWISE_DIV, 6) X(kSub, POINTWISE_SUB, 9)              \
  X(kExp, POINTWISE_EXP, 13) X(kLog, POINTWISE_LOG, 15) X(kAtLeast, POINTWISE_CMP_GE, 303)                             \
  X(kIndex, POINTWISE_GEN_INDEX, 501) X(kSelect, POINTWISE_BINARY_SELECT, 601)                                         \
  X(kCrossCorrelation, CROSS_CORRELATION, 1) X(kHeuristicA, HEUR_MODE_A, 3)                                            \
  X(kNoteNarrowsInputs, NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, 1)                                                         \
  X(kNoteNarrowSums, NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, 2)                                                    \
  X(kNoteUnrepeatable, NUMERICAL_NOTE_NONDETERMINISTIC, 4)                                                             \
                                                                                                                       \
  X(kTypeHandle, TYPE_HANDLE, 0) X(kTypeDataType, TYPE_DATA_TYPE, 1) X(kTypeBoolean, TYPE_BOOLEAN, 2)                  \
  X(kTypeInt64, TYPE_INT64, 3) X(kTypeFloat, TYPE_FLOAT, 4) X(kTypePointer, TYPE_VOID_PTR, 6)                          \
  X(kTypeConvolutionMode, TYPE_CONVOLUTION_MODE, 7) X(kTypeHeuristicMode, TYPE_HEUR_MODE, 8)                           \
  X(kTypeNote, TYPE_NUMERICAL_NOTE, 11) X(kTypePointwiseMode, TYPE_POINTWISE_MODE, 14)                                 \
  X(kTypeDescriptor, TYPE_BACKEND_DESCRIPTOR, 15) X(kTypeReduction, TYPE_REDUCTION_OPERATOR_TYPE, 18)                  \
  X(kTypeChar, TYPE_CHAR, 24)                                                                                          \
                                                                                                                       \
  X(kTensor, BACKEND_TENSOR_DESCRIPTOR, 17) X(kTensorAlignment, ATTR_TENSOR_BYTE_ALIGNMENT, 900)                       \
  X(kTensorType, ATTR_TENSOR_DATA_TYPE, 901) X(kTensorSizes, ATTR_TENSOR_DIMENSIONS, 902)                              \
  X(kTensorStrides, ATTR_TENSOR_STRIDES, 903) X(kTensorId, ATTR_TENSOR_UNIQUE_ID, 906)                                 \
  X(kTensorVirtual, ATTR_TENSOR_IS_VIRTUAL, 907) X(kTensorByValue, ATTR_TENSOR_IS_BY_VALUE, 908)                       \
                                                                                                                       \
  X(kPointwise, BACKEND_POINTWISE_DESCRIPTOR, 0) X(kPointwiseMode, ATTR_POINTWISE_MODE, 0)                             \
  X(kPointwiseType, ATTR_POINTWISE_MATH_PREC, 1) X(kPointwiseAxis, ATTR_POINTWISE_AXIS, 9)                             \
  X(kPointwiseOp, BACKEND_OPERATION_POINTWISE_DESCRIPTOR, 13)                                                          \
  X(kPointwiseOpSettings, ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, 750)                                                 \
  X(kPointwiseOpFirst, ATTR_OPERATION_POINTWISE_XDESC, 751) X(kPointwiseOpSecond, ATTR_OPERATION_POINTWISE_BDESC, 752) \
  X(kPointwiseOpOut, ATTR_OPERATION_POINTWISE_YDESC, 753) X(kPointwiseOpThird, ATTR_OPERATION_POINTWISE_TDESC, 758)    \
                                                                                                                       \
  X(kMatmul, BACKEND_MATMUL_DESCRIPTOR, 18) X(kMatmulType, ATTR_MATMUL_COMP_TYPE, 1500)                                \
  X(kMatmulOp, BACKEND_OPERATION_MATMUL_DESCRIPTOR, 19) X(kMatmulOpA, ATTR_OPERATION_MATMUL_ADESC, 1520)               \
  X(kMatmulOpB, ATTR_OPERATION_MATMUL_BDESC, 1521) X(kMatmulOpOut, ATTR_OPERATION_MATMUL_CDESC, 1522)                  \
  X(kMatmulOpSettings, ATTR_OPERATION_MATMUL_DESC, 1523)                                                               \
                                                                                                                       \
  X(kReduction, BACKEND_REDUCTION_DESCRIPTOR, 21) X(kReductionMode, ATTR_REDUCTION_OPERATOR, 1600)                     \
  X(kReductionType, ATTR_REDUCTION_COMP_TYPE, 1601) X(kReductionOp, BACKEND_OPERATION_REDUCTION_DESCRIPTOR, 22)        \
  X(kReductionOpIn, ATTR_OPERATION_REDUCTION_XDESC, 1610) X(kReductionOpOut, ATTR_OPERATION_REDUCTION_YDESC, 1611)     \
  X(kReductionOpSettings, ATTR_OPERATION_REDUCTION_DESC, 1612)                                                         \
                                                                                                                       \
  X(kConvolution, BACKEND_CONVOLUTION_DESCRIPTOR, 1) X(kConvolutionType, ATTR_CONVOLUTION_COMP_TYPE, 100)              \
  X(kConvolutionMode, ATTR_CONVOLUTION_CONV_MODE, 101) X(kConvolutionDilations, ATTR_CONVOLUTION_DILATIONS, 102)       \
  X(kConvolutionStrides, ATTR_CONVOLUTION_FILTER_STRIDES, 103)                                                         \
  X(kConvolutionPadAfter, ATTR_CONVOLUTION_POST_PADDINGS, 104)                                                         \
  X(kConvolutionPadBefore, ATTR_CONVOLUTION_PRE_PADDINGS, 105) X(kConvolutionAxes, ATTR_CONVOLUTION_SPATIAL_DIMS, 106) \
  X(kConvolutionOp, BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, 10)                                              \
  X(kConvolutionOpAlpha, ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 700)                                                \
  X(kConvolutionOpBeta, ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 701)                                                  \
  X(kConvolutionOpSettings, ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, 702)                                         \
  X(kConvolutionOpFilter, ATTR_OPERATION_CONVOLUTION_FORWARD_W, 703)                                                   \
  X(kConvolutionOpIn, ATTR_OPERATION_CONVOLUTION_FORWARD_X, 704)                                                       \
  X(kConvolutionOpOut, ATTR_OPERATION_CONVOLUTION_FORWARD_Y, 705)                                                      \
                                                                                                                       \
  X(kGraph, BACKEND_OPERATIONGRAPH_DESCRIPTOR, 15) X(kGraphHandle, ATTR_OPERATIONGRAPH_HANDLE, 800)                    \
  X(kGraphOps, ATTR_OPERATIONGRAPH_OPS, 801)                                                                           \
  X(kCard, BACKEND_DEVICEPROP_DESCRIPTOR, 38) X(kCardJson, ATTR_DEVICEPROP_JSON_REPRESENTATION, 2702)                  \
  X(kHeuristic, BACKEND_ENGINEHEUR_DESCRIPTOR, 4) X(kHeuristicMode, ATTR_ENGINEHEUR_MODE, 200)                         \
  X(kHeuristicGraph, ATTR_ENGINEHEUR_OPERATION_GRAPH, 201) X(kHeuristicResults, ATTR_ENGINEHEUR_RESULTS, 202)          \
  X(kHeuristicCard, ATTR_ENGINEHEUR_DEVICEPROP, 204)                                                                   \
  X(kConfig, BACKEND_ENGINECFG_DESCRIPTOR, 3) X(kConfigEngine, ATTR_ENGINECFG_ENGINE, 300)                             \
  X(kEngine, BACKEND_ENGINE_DESCRIPTOR, 2) X(kEngineNotes, ATTR_ENGINE_NUMERICAL_NOTE, 1303)                           \
  X(kPlan, BACKEND_EXECUTION_PLAN_DESCRIPTOR, 5) X(kPlanHandle, ATTR_EXECUTION_PLAN_HANDLE, 400)                       \
  X(kPlanConfig, ATTR_EXECUTION_PLAN_ENGINE_CONFIG, 401) X(kPlanWorkspace, ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 402)    \
  X(kPlanCard, ATTR_EXECUTION_PLAN_DEVICEPROP, 407)                                                                    \
  X(kPack, BACKEND_VARIANT_PACK_DESCRIPTOR, 16) X(kPackIds, ATTR_VARIANT_PACK_UNIQUE_IDS, 1000)                        \
  X(kPackPointers, ATTR_VARIANT_PACK_DATA_POINTERS, 1001) X(kPackWorkspace, ATTR_VARIANT_PACK_WORKSPACE, 1003)

// Our name, the library's symbol, and the parameters. Each returns a status, which is 0 for success.
#define INGOT_CUDNN_FUNCTIONS(X)                                                                                       \
  X(create_handle, cudnnCreate, (void**))                                                                              \
  X(set_stream, cudnnSetStream, (void*, void*))                                                                        \
  X(create, cudnnBackendCreateDescriptor, (int, void**))                                                               \
  X(destroy, cudnnBackendDestroyDescriptor, (void*))                                                                   \
  X(finalize, cudnnBackendFinalize, (void*))                                                                           \
  X(set, cudnnBackendSetAttribute, (void*, int, int, std::int64_t, const void*))                                       \
  X(get, cudnnBackendGetAttribute, (void*, int, int, std::int64_t, std::int64_t*, void*))                              \
  X(execute, cudnnBackendExecute, (void*, void*, void*))
// clang-format on

#define INGOT_CONSTANT(name, theirs, value) inline constexpr int name = value;
INGOT_CUDNN_CONSTANTS(INGOT_CONSTANT)
#undef INGOT_CONSTANT

struct Api {
#define INGOT_MEMBER(name, symbol, parameters) int(*name) parameters = nullptr;
  INGOT_CUDNN_FUNCTIONS(INGOT_MEMBER)
#undef INGOT_MEMBER
};

/// Opens the library on first use, and returns null when there is none of 9.10 or later. Thread-safe.
const Api* api();

} // namespace ingot::library::dnn
