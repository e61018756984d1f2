#pragma once

#include <cstdint>

#include "backend/constants.h"

// What the program and its plug-in agree on. Only plain data and C functions cross, since the two are built apart.
namespace bitsmith::plugin {

// Raise it with any change to this file.
inline constexpr int32_t kApiVersion = 1;

// Row-major values in memory that the device can read.
struct Array;
enum class Type : int32_t { kF32, kF16, kBf16, kU8, kU32 };

// Where and how one call computes.
struct Target {
  bool gpu = false;
  bool exact = true;         // otherwise the operands of float32 products may be rounded to TF32
  int64_t memory_limit = 0;  // 0 for none
  int64_t cache_bytes = 0;   // of freed arrays that may wait to be used again
};

struct DeviceFacts {
  const char *kind = "", *model = "";  // "metal", "cuda" or "mlx-cpu"; "Apple M4 Max"
  int64_t memory = 0;                  // that a GPU can give; 0 for a CPU
};

// Matrices of one shape, [count, rows, cols]: floats, E4M3 codes in bytes, or MLX's affine codes in words.
struct Weights {
  const Array* values = nullptr;
  const Array *scales = nullptr, *biases = nullptr;  // [count, rows, cols / group]. E4M3 has only scales
  int32_t bits = 0, group = 0;
};

// A pick is one row's visit to one expert. The picks are sorted by expert.
struct ExpertCall {
  const Array* x = nullptr;
  const Array *rows = nullptr, *experts = nullptr, *shares = nullptr;  // [picks]
  const Array* places = nullptr;  // [rows of x, top_k]: each row's picks. Their count stands for one that is absent
  Weights gate, up, down;         // `up` may have no values
  const Array *gate_bias = nullptr, *up_bias = nullptr, *down_bias = nullptr;  // [experts, outputs], if any
  Nonlinearity nonlinearity = Nonlinearity::kSilu;
};

// A sequence has `length` rows of queries, and `past` + `length` of keys and values.
struct SequenceRows {
  int32_t past = 0, length = 0;
};

struct AttentionCall {
  const Array *q = nullptr, *k = nullptr, *v = nullptr;  // [rows, heads, size], the sequences end to end
  const Array* sinks = nullptr;                          // [heads], if any
  const SequenceRows* sequences = nullptr;
  int32_t count = 0, window = 0;
  float scale = 1;
};

// Any thread may call these. One that fails gives null or false. Each array that they give must be released.
struct Api {
  int32_t version;
  const char* built_for;  // the version of libmlx
  const char* (*loaded_version)();
  // Of this thread's last failure.
  const char* (*last_error)(bool* out_of_memory);
  bool (*open)(bool gpu, DeviceFacts* facts);

  // The caller fills `*data` before it passes the array on.
  Array* (*allocate)(const Target*, Type, const int32_t* shape, int32_t dimensions, void** data);
  const void* (*read)(const Array*);
  void (*release)(Array*);

  // op(a) · op(b), plus `sum` if that is given.
  Array* (*product)(const Target*, const Array* a, bool transpose_a, const Array* b, bool transpose_b,
                    const Array* sum);
  // x · wᵀ, for a single matrix.
  Array* (*project)(const Target*, const Array* x, const Weights*);
  // Σ share · down(f(gate x) ⊙ up x) over each row's picks, plus `sum` if that is given.
  Array* (*experts)(const Target*, const ExpertCall*, const Array* sum);
  // Causal attention.
  Array* (*attend)(const Target*, const AttentionCall*);
  // Σ r rᵀ over each [start, end) of `segments`, with r = x[rows[i]] · factors[i].
  Array* (*hessians)(const Target*, const Array* x, const Array* rows, const Array* factors, const Array* segments);

  // `transport` is one of mlx.distributed's: ring, jaccl, nccl or mpi.
  bool (*join)(const char* transport, int32_t* rank, int32_t* size);
  // The bytes of all ranks, in their order, until the next call. It fails after `seconds`, unless that is 0.
  const void* (*all_gather)(const void* own, int64_t bytes, double seconds);
};

// The plug-in's only export is `extern "C" const Api* bitsmith_plugin()`.
inline constexpr const char* kEntryPoint = "bitsmith_plugin";

}  // namespace bitsmith::plugin
