#include "workflow/calibrated_build.h"

#include <deque>

#include "checkpoint/stream.h"

namespace bitsmith {

namespace {

class WriterSink : public CalibrationSink {
 public:
  WriterSink(ModelWriter& writer, Backend& backend) : writer_(writer), backend_(backend) {}

  void write_quantized(const TensorInfo& tensor, std::span<const Quantized> matrices) override {
    backend_.pool().parallel_for(std::ssize(matrices),
                                 [&](int64_t expert, int) { writer_.write(tensor, expert, 0, matrices[expert]); });
  }

  void write_unchanged(const TensorInfo& tensor) override {
    write_tensor(writer_.blueprint().choice(tensor), writer_, backend_);
  }

  void commit() override { writer_.commit(); }

 private:
  ModelWriter& writer_;
  Backend& backend_;
};

}  // namespace

CalibrationSettings calibration_settings(const Blueprint& blueprint, int64_t max_memory) {
  const auto target_of = [&blueprint](const TensorInfo& tensor) {
    const TensorChoice& choice = blueprint.choice(tensor);
    return TensorTarget{choice.spec, choice.method};
  };
  return {.target_of = target_of, .dtype = blueprint.type, .max_memory = max_memory};
}

std::vector<CalibrationReport> write_calibrated(std::span<ModelWriter* const> writers, std::span<const Sequence> text,
                                                int64_t max_memory, Backend& backend) {
  std::deque<WriterSink> sinks;
  std::vector<CalibrationJob> jobs;
  for (ModelWriter* writer : writers) {
    jobs.push_back({calibration_settings(writer->blueprint(), max_memory), sinks.emplace_back(*writer, backend)});
    jobs.back().settings.work_folder = writer->scratch_folder();
  }
  return calibrate_together(writers.front()->source(), text, jobs, backend);
}

}  // namespace bitsmith
