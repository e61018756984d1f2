#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// What a block declares about each of its tensors. Loading, writing, calibration, planning and `synth` go by this.
namespace bitsmith {

enum class TensorClass { kRoutedExperts, kSharedExpert, kMlp, kDeltaNet, kAttention, kEmbeddings, kHead, kUnquantized };
inline constexpr int kTensorClassCount = static_cast<int>(TensorClass::kUnquantized) + 1;
// "routed_experts" and so on.
std::string_view class_name(TensorClass tensor_class);

enum class TensorKind {
  kVector,       // [cols], never quantized
  kVectors,      // [rows, cols]: a vector for each expert, never quantized
  kConvolution,  // [channels, taps], never quantized
  kMatrix,       // [outputs, inputs]
  kStack,        // one matrix for each expert, or for each head
};

// A norm's gain, and the files that hold it as gain − 1.
enum class Gain { kNone, kPlain, kMinusOneInSource, kMinusOneEverywhere };

// How a stored tensor holds the matrices of a stack.
enum class Packing {
  kRows,              // [count, parts · rows, cols], one part after another
  kAlternateMxfp4,    // the parts take rows in turn, in NAME_blocks and NAME_scales
  kColumns,           // [count, cols, parts · rows]: transposed, one part after another
  kAlternateColumns,  // the same, but the parts take columns in turn
  kHeadRows,          // [count · period, cols], from row `first` of each period
  kHeadColumns,       // [count · period, rows]: the same, transposed
};

// Where a Hugging Face checkpoint may keep a tensor that MLX names otherwise.
struct SourceName {
  std::string name;         // inside the layer, in full; {} stands for an expert's number
  int part = 0, parts = 1;  // each matrix is this share of the rows of a fused one
  Packing packing = Packing::kRows;
  int64_t first = 0, period = 0;

  bool by_expert() const { return name.find("{}") != std::string::npos; }
  bool by_columns() const { return packing == Packing::kColumns || packing == Packing::kAlternateColumns; }
};

// A tensor's place among those of its layer.
using Slot = int;
inline constexpr Slot kNoSlot = -1;
// The layer of the embedding, the final norm and the head.
inline constexpr int kOutsideLayers = -1;

struct TensorInfo {
  std::string role;  // its MLX name inside the layer, such as "self_attn.q_proj"; a matrix's has no ".weight"
  TensorKind kind = TensorKind::kVector;
  TensorClass tensor_class = TensorClass::kUnquantized;
  int64_t count = 1, rows = 1, cols = 1;
  int64_t active = 1;               // how many of the `count` matrices one token reads
  std::vector<SourceName> sources;  // the first is the one to write
  Gain gain = Gain::kNone;
  Slot same_format_as = kNoSlot;  // some engines join two matrices, and dequantize both if their formats differ
  bool writes = false;            // its output is added to the block's
  bool routes = false;            // its output weighs experts
  bool mlx_lm_protects = false;   // mlx-lm's convert keeps it at 8 bits
  bool never_quantized = false;   // a matrix that MLX loaders take only as floats
  bool published_as_mxfp4 = false;
  bool copied = false;            // it is MXFP4 in the files at hand, and a build takes it as it is
  bool keeps_float32 = false;     // if the source has it so
  float mean = 0, spread = 0.1F;  // of a vector's values in a random model
  bool uncalibrated = false;      // a matrix whose input calibration does not see, so that it gets the plain search
  // A table too large to hold, of which a token reads a row or two. It always lies in mapped files; see Tensors.
  bool streamed = false;
  int part = -1;                       // its number, if a table is stored as several tensors of one role
  std::vector<int64_t> integers = {};  // for a vector that the config implies and loaders want stored, as int64

  // Set as the model is put together.
  int layer = kOutsideLayers, branch = 0;
  Slot slot = 0;
  std::string name;  // its full MLX name

  // Its name inside the layer.
  std::string path() const { return part < 0 ? role : role + "." + std::to_string(part); }
  bool is_matrix() const { return kind == TensorKind::kMatrix || kind == TensorKind::kStack; }
  int64_t parameters() const { return count * rows * cols; }
  // What a file holds less than the true values.
  float offset_in_source() const { return gain == Gain::kMinusOneInSource ? 1 : offset_in_mlx(); }
  float offset_in_mlx() const { return gain == Gain::kMinusOneEverywhere ? 1 : 0; }
};

}  // namespace bitsmith
