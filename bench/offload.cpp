// Runs a build as on a GPU, with a stand-in for the plug-in, and counts what goes there and what stays on the CPU.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "backend/mlx/mlx_backend.h"
#include "build_options.h"
#include "job/driver.h"
#include "model/model_files.h"
#include "stand_in_device.h"

using namespace bitsmith;

namespace {

// Counts the multiply-adds that each operation needs, by where it ran.
class CountingBackend final : public MlxBackend {
 public:
  explicit CountingBackend(ThreadPool& pool)
      : MlxBackend(pool, {}, [&pool] { return MlxDevice(stand_in::kApi, true, pool); }) {}

  void matmul(ConstRows x, std::span<const Product> products, Mode mode) override {
    int64_t outputs = 0;
    for (const Product& product : products) outputs += product.y.cols;
    count(x.rows * x.cols * outputs, [&] { MlxBackend::matmul(x, products, mode); });
  }

  void matmul_by_head(std::span<const MatrixView> weights, ConstRows x, Rows y, Mode mode) override {
    count(x.rows * x.cols * y.cols, [&] { MlxBackend::matmul_by_head(weights, x, y, mode); });
  }

  void gemm(ConstRows a, ConstRows b, Rows c, const GemmOptions& options) override {
    count(a.rows * a.cols * c.cols / (options.lower_only ? 2 : 1), [&] { MlxBackend::gemm(a, b, c, options); });
  }

  void add_experts(const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode) override {
    count(std::ssize(routing.experts) * experts.gate[0].rows * x.cols * (experts.up.empty() ? 2 : 3),
          [&] { MlxBackend::add_experts(experts, routing, x, y, mode); });
  }

  void attention(const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q, ConstRows k,
                 ConstRows v, Rows out, Mode mode) override {
    int64_t pairs = 0;
    for (const AttentionSlice& slice : slices) pairs += slice.length * (slice.position + slice.length / 2);
    count(pairs * (q.cols + out.cols), [&] { MlxBackend::attention(shape, slices, q, k, v, out, mode); });
  }

  void delta_net(const DeltaNet& net, std::span<const DeltaSlice> slices, const DeltaInputs& inputs,
                 Rows out) override {
    // Recall, update and output.
    count(3 * out.rows * out.cols * net.key_dim, [&] { MlxBackend::delta_net(net, slices, inputs, out); });
  }

  double on_device = 0, on_cpu = 0;

 private:
  void count(int64_t work, FunctionRef<void()> call) {
    const double calls = stand_in::counts.calls;
    call();
    (stand_in::counts.calls > calls ? on_device : on_cpu) += static_cast<double>(work);
  }
};

// Assumed, in multiply-adds and bytes a second. With shared memory, the copying is in the CPU's time already.
struct Machine {
  const char* name;
  double exact_rate, rounded_rate, link_rate, call_seconds, cores_of_ours;
};
constexpr Machine kMachines[] = {{"M4 Max", 3.3e12, 3.3e12, 0, 300e-6, 6}, {"H100", 15e12, 50e12, 25e9, 100e-6, 8}};

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 3) {
    fmt::print(stderr, "usage: bench_offload SOURCE OUTPUT target_bpw=4.6 [KEYWORD=VALUE...]\n");
    return 2;
  }
  Options options(cmd::kBuild);
  set_build_options(options, words);
  ThreadPool pool(1);
  CountingBackend backend(pool);
  run_job(options, backend);

  const stand_in::Counts& counts = stand_in::counts;
  const double layers = ModelFiles(words[0]).config().layer_count(),
               cpu_seconds = thread_cpu_seconds() - counts.seconds;
  const double on_device = backend.on_device + counts.hessian_work / 2;
  fmt::print("Through the plug-in: {:.1f}% of the multiply-adds\n", 100 * on_device / (on_device + backend.on_cpu));
  fmt::print(
      "For each layer: {:.0f} calls, {:.1f} GB sent, {:.1f} GB fetched, {:.1f} T multiply-adds exact and {:.1f} T in "
      "TF32\n",
      counts.calls / layers, counts.bytes_sent / layers / 1e9, counts.bytes_fetched / layers / 1e9,
      counts.exact_work / layers / 1e12, counts.rounded_work / layers / 1e12);
  fmt::print("Processor seconds for each layer on {}: {:.0f} that remain, and {:.0f} in the stand-in\n",
             processor_name(), cpu_seconds / layers, counts.seconds / layers);
  for (const Machine& machine : kMachines) {
    const double device = counts.exact_work / machine.exact_rate + counts.rounded_work / machine.rounded_rate +
                          counts.calls * machine.call_seconds +
                          (machine.link_rate > 0 ? (counts.bytes_sent + counts.bytes_fetched) / machine.link_rate : 0);
    fmt::print("Derived for an {}, seconds for each layer: {:.1f} on the GPU and {:.1f} on the CPU\n", machine.name,
               device / layers, cpu_seconds / machine.cores_of_ours / layers);
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
