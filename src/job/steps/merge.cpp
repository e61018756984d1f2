#include "adapter/merged_model.h"
#include "base/system.h"
#include "base/units.h"
#include "checkpoint/stream.h"
#include "job/steps/steps.h"

namespace bitsmith {

namespace {

void merge_adapter(Job& job) {
  const auto lora = std::make_shared<const Lora>(*job.options.adapter);
  // Until the weights are there, a folder with the merged model's headers stands in.
  auto outline_folder = std::make_shared<ScratchFolder>("merged");
  const MergeOutline outline = outline_merged_model(job.source->folder(), *lora, outline_folder->path());
  job.source->stand_in(outline_folder->path());
  job.stray_tensor = outline.stray_tensor;
  const int64_t memory = 2 * estimate_stream_memory(job.files(), job.threads()) +
                         static_cast<int64_t>(fs::file_size(lora->weights_path()));
  const int64_t disk = job.folder_bytes(outline.bytes);
  job.phases.push_back({"merge",
                        format_count(outline.parameters) + " weights",
                        {.products = outline.multiply_adds + 3 * kStoreCost * real(outline.parameters)},
                        {memory, memory, disk},
                        disk,
                        "merging the adapter",
                        {},
                        [&job, lora, outline_folder] {
                          const StepFolder folder = job.work->step("merge", job.key(changes::kNothing));
                          job.source->stand_in(folder.path());
                          write_merged_model(job.source->folder(), *lora, folder, job.backend);
                        }});
}

}  // namespace

void merge(Job& job) {
  if (job.options.adapter) {
    merge_adapter(job);
  } else {
    job.stray_tensor = job.files().stray_tensor();
  }
}

}  // namespace bitsmith
