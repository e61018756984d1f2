#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "backend/constants.h"
#include "backend/device.h"
#include "backend/kv_cache.h"
#include "base/rows.h"
#include "base/team.h"
#include "base/thread_pool.h"
#include "format/matrix.h"

namespace bitsmith {

// kInt8 rounds the inputs of affine products to int8 in groups, and keeps keys and values in 16 bits.
// kBf16 and kInt16 let a processor that is faster for it round both operands of a prompt's products: to bf16 or
// better, or to integers of 16 bits, whose error is a sixth as large. Otherwise they are kFloat.
enum class Activations { kFloat, kInt8, kBf16, kInt16 };
inline std::string_view activations_name(Activations activations) {
  constexpr std::string_view kNames[] = {"float", "int8", "bf16", "int16"};
  return kNames[static_cast<int>(activations)];
}
// Prompt and decode kernels sum in different orders. A row's role chooses between them, never the batch size,
// so a row's result depends neither on its neighbours nor on the number of threads.
enum class Phase { kPrompt, kDecode };
struct Mode {
  Activations activations = Activations::kFloat;
  Phase phase = Phase::kPrompt;
  bool byte_cache = false;  // keys and values take 8 bits
  // A row's last bits may depend on its batch, though still not on the threads. A BLAS may then do the float products.
  bool bulk = false;

  // Of a cached key or value. Below 32 they are integers; see kKvStrip.
  int kv_bits() const { return byte_cache ? 8 : activations == Activations::kInt8 ? 16 : 32; }
};

// y = x · weightᵀ
struct Product {
  const MatrixView* weight;
  Rows y;
};

// The experts chosen for each row, most likely first.
struct Routing {
  int top_k = 0;
  std::vector<int32_t> experts;  // [rows, top_k]
  std::vector<float> weights;    // [rows, top_k]
};

struct Experts {
  std::span<const MatrixView> gate, up, down;  // `up` may be empty, as for Backend::glu
  Nonlinearity nonlinearity = Nonlinearity::kSilu;
  std::span<const float> gate_bias = {}, up_bias = {}, down_bias = {};  // [experts, outputs]; all three, or none
};

// Experts are chosen by σ(logit) + bias, from the `top_groups` of `groups` equal runs whose best two sum highest.
struct SigmoidChoice {
  std::span<const float> bias;
  int groups = 1, top_groups = 1;
};

// c = alpha · op(a) · op(b), or c += the same.
struct GemmOptions {
  bool transpose_a = false, transpose_b = false;
  float alpha = 1;
  bool accumulate = false;
  bool lower_only = false;  // only c[i][j] with j ≤ i is needed; the rest of c is left unspecified
  // How far the operands may be rounded. With kInt8, the error of a row of a or a column of b is at most a twentieth of
  // its length, and a hundredth for normal values.
  Activations rounding = Activations::kFloat;
  // With `accumulate`: a device may keep what it adds here, in place of in c, so that many calls copy c only once.
  std::unique_ptr<DeviceSum>* pending = nullptr;
};

// What gemm may keep, on its caller's thread, for each row and each column of c.
inline constexpr int64_t kGemmBytesPerLine = 1040;

struct AttentionShape {
  int heads = 0, kv_heads = 0, head_dim = 0;
  float scale = 1;                    // of the scores
  int window = 0;                     // a query sees this many positions, its own included; 0 for all
  int value_dim = 0;                  // 0: head_dim. It is never more
  std::span<const float> sinks = {};  // if any, a score for each head that joins its softmax and has no value
  // If it is set, bit p of row r says whether the batch's row r sees position p, which it must of at least one. There
  // is then no window.
  const uint64_t* mask = nullptr;
  int64_t mask_stride = 0;  // words

  int64_t value_size() const { return value_dim > 0 ? value_dim : head_dim; }
  int64_t first_visible(int64_t position) const { return window > 0 && position >= window ? position + 1 - window : 0; }
};

// The last `drafts` rows of a slice are guesses, after which the sequence must be able to go on from an earlier row.
// They push nothing out of a window, and leave no trace in a tail or a recurrent state.

// `length` consecutive rows of a batch, which continue one sequence from `position`.
struct AttentionSlice {
  KvCache* cache;
  int64_t position, length, drafts = 0;
  bool transient = false;  // it is a whole sequence, and nothing reads its cache afterwards
};

// A gated DeltaNet's widths and its small weights.
struct DeltaNet {
  int key_heads = 0, value_heads = 0, key_dim = 0, value_dim = 0, conv_width = 0;
  float norm_epsilon = 0;
  std::span<const float> conv;            // [conv_width, channels], oldest input first
  std::span<const float> a_log, dt_bias;  // [value_heads]
  std::span<const float> norm_gain;       // [value_dim]
  bool sigmoid_gate = false;              // on the output, in place of SiLU

  int64_t channels() const { return 2 * int64_t{key_heads} * key_dim + int64_t{value_heads} * value_dim; }
};

struct DeltaSlice {
  float* conv_tail;  // [conv_width − 1, channels], the last inputs
  float* state;      // key_dim × value_dim values for each value head, in an order that the back end chooses
  int64_t length, drafts = 0;
};

struct ConvolutionSlice {
  float* tail;  // [taps − 1, channels], the last inputs
  int64_t length, drafts = 0;
};

struct DeltaInputs {
  Rows qkv;  // overwritten
  ConstRows z, a, b;
};

// Mamba-2's state space. For each head, with Δ = softplus(dt + dt_bias) kept within the limits:
// S ← exp(−Δ · e^a_log) · S + Δ · x bᵀ, and y = S c + skip · x.
struct StateSpace {
  int heads = 0, head_dim = 0, state_dim = 0;
  int groups = 1;  // of neighbouring heads that share b and c
  float least_step = 0, most_step = 0;
  std::span<const float> a_log = {}, dt_bias = {}, skip = {};  // [heads]

  int64_t width() const { return int64_t{heads} * head_dim; }
  // Of x, b and c, side by side.
  int64_t channels() const { return width() + 2 * int64_t{groups} * state_dim; }
};

struct ScanSlice {
  float* state;  // head_dim × state_dim values for each head, in an order that the back end chooses
  int64_t length, drafts = 0;
};

// Coarse operations on whole batches. Any of them may be called from inside a pool task.
class Backend {
 public:
  virtual ~Backend() = default;

  // The kernel set: "avx512-vnni", "metal+neon", "reference" and so on.
  virtual std::string_view name() const = 0;
  // Where it computes, for a sentence: "the CPU (avx2)".
  virtual std::string description() const { return "the CPU (" + std::string(name()) + ")"; }
  // Why `--device auto` did not take a GPU, if it did not.
  virtual std::string why_no_gpu() const { return {}; }
  virtual ThreadPool& pool() const = 0;
  virtual bool has_bf16_products() const { return false; }
  // Into how many parts a caller may cut its calls of gemm, with no result depending on the threads.
  virtual int cuts_for_gemm() const { return pool().width(); }

  // The ranks that loops over sequences, experts and probes are dealt out to. The operations here are each rank's own.
  Team& team() const { return *team_; }
  void join(Team& ranks) { team_ = &ranks; }
  // Each kind of description() among the ranks, for a sentence or a key. All ranks must call it.
  std::string team_description() const;

  // Null if all is done on the CPU. The next four then do nothing.
  virtual const DeviceInfo* device() const { return nullptr; }
  virtual DeviceBudget device_budget() const { return {}; }
  virtual void set_device_budget(DeviceBudget /*budget*/) {}
  // Products are served from the device when they are given these very objects, which must outlive the hold.
  virtual DeviceHold hold(std::span<const MatrixView> /*weights*/) { return {}; }
  // Null also if they do not fit.
  virtual std::unique_ptr<DeviceRows> keep_rows(int64_t /*rows*/, int64_t /*cols*/) { return {}; }

  // Rows first_row… of a weight as floats, exactly as decode_rows gives them.
  virtual void decode(const MatrixView& weight, int64_t first_row, Rows out) = 0;
  // Several weights applied to one input.
  virtual void matmul(ConstRows x, std::span<const Product> products, Mode mode) = 0;
  void matmul(const MatrixView& weight, ConstRows x, Rows y, Mode mode = {}) {
    const Product product{&weight, y};
    matmul(x, {&product, 1}, mode);
  }
  // Row i of x meets weight i mod weights.size(): each head of a token has its own matrix.
  virtual void matmul_by_head(std::span<const MatrixView> weights, ConstRows x, Rows y, Mode mode) = 0;
  virtual void gemm(ConstRows a, ConstRows b, Rows c, const GemmOptions& options) = 0;

  // Softmax over each row of logits, then the top_k largest, ties to the lower index.
  virtual void route(ConstRows logits, int top_k, bool renormalize, Routing& routing) = 0;
  // The top_k by `choice`, ties to the lower index, and then those of the other groups. A weight is σ(logit).
  virtual void route_by_sigmoid(ConstRows logits, int top_k, const SigmoidChoice& choice, Routing& routing) = 0;
  // y += Σ weight · down(f(gate x) ⊙ up x) over each row's experts.
  virtual void add_experts(const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode) = 0;

  // Normalizes each run of gain.size() columns by itself. y may be x.
  virtual void rms_norm(ConstRows x, std::span<const float> gain, float epsilon, Rows y) = 0;
  // gate = f(gate) ⊙ up, or f(gate) if `up` has no rows.
  virtual void glu(Nonlinearity f, Rows gate, ConstRows up) = 0;
  // x ⊙= sigmoid(gate). A gate of one column covers the whole row.
  virtual void sigmoid_gate(Rows x, ConstRows gate) = 0;
  // y += x. An x with a stride of 0 adds one row to all.
  virtual void add(ConstRows x, Rows y) = 0;
  // y ⊙= x
  virtual void multiply(ConstRows x, Rows y) = 0;
  // x = cap · tanh(x / cap)
  virtual void soft_cap(Rows x, float cap) = 0;
  // Column c of y becomes column order[c] of x.
  virtual void gather_columns(ConstRows x, std::span<const int32_t> order, Rows y) = 0;
  virtual void copy(ConstRows x, Rows y) = 0;
  virtual void scale(Rows x, float factor) = 0;
  virtual void fill(Rows x, float value) = 0;
  // Turns the pair (i, i + n) of each head, for i < n. A row of `turns` is n cosines, then n sines.
  virtual void rope(Rows x, int head_dim, ConstRows turns) = 0;

  // Appends k and v to each slice's cache, then causal attention. Positions behind the window leave the cache.
  virtual void attention(const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q, ConstRows k,
                         ConstRows v, Rows out, Mode mode) = 0;
  // Causal convolution of each column by itself; `taps` has a row for each input, the oldest first. It advances each
  // slice's tail.
  virtual void convolve(ConstRows taps, std::span<const ConvolutionSlice> slices, ConstRows x, Rows out) = 0;
  // Causal convolution, the gated delta rule and the gated norm. It advances each slice's state.
  virtual void delta_net(const DeltaNet& net, std::span<const DeltaSlice> slices, const DeltaInputs& inputs,
                         Rows out) = 0;
  // It advances each slice's state.
  virtual void scan(const StateSpace& space, std::span<const ScanSlice> slices, ConstRows xbc, ConstRows dt,
                    Rows out) = 0;

 private:
  Team alone_;
  Team* team_ = &alone_;
};

inline constexpr std::string_view kDeviceNames[] = {"auto", "cpu", "gpu", "metal", "cuda", "mlx-cpu"};

// As --device takes it, or "reference" for the plain kernels that define each operation. A device that is not there is
// an error. With "auto", a GPU is looked for only when there is work for it, or when the back end is asked about it.
std::unique_ptr<Backend> make_backend(std::string_view device, ThreadPool& pool);

}  // namespace bitsmith
