#include "adapter/merged_files.h"
#include "adapter/merged_model.h"
#include "base/error.h"
#include "base/strings.h"
#include "base/system.h"
#include "base/units.h"
#include "checkpoint/stream.h"
#include "job/steps/steps.h"
#include "text/chat_template.h"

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
  job.phases.push_back({.name = "merge",
                        .detail = format_count(outline.parameters) + " weights",
                        .work = {.products = outline.multiply_adds + 3 * kStoreCost * real(outline.parameters)},
                        .footprint = {memory, memory, disk},
                        .kept_disk = disk,
                        .activity = "merging the adapter",
                        .run = [&job, lora, outline_folder] {
                          const StepFolder folder = job.work->step("merge", job.key(changes::kNothing));
                          job.source->stand_in(folder.path());
                          write_merged_model(job.source->folder(), *lora, folder, job.backend);
                        }});
}

// It goes over the source as an adapter's own template would, so no file that a loader reads keeps the old one.
void replace_chat_template(Job& job) {
  const std::string path = *job.options.chat_template, label = "--chat-template " + path;
  if (!fs::is_regular_file(path)) fail(ErrorKind::kUsage, "{} is a pipe; save it to a file", label);
  const auto lay_over = [&job,
                         text = std::string(without_bom(read_file(path, kMaxJsonFileBytes)))](const fs::path& folder) {
    fs::create_directory(folder / "given");
    write_file(folder / "given/chat_template.jinja", text);
    link_merged_files(job.options.adapter ? job.files().folder() : job.source->folder(), folder / "given",
                      folder / "model");
    job.source->stand_in(folder / "model");
  };
  const Json chat = Json::array({{{"role", "user"}, {"content", "a message"}}});
  if (!contains(ChatTemplate::load_instead(job.files().folder(), path, "--chat-template").render(chat), "a message")) {
    fail(ErrorKind::kInput, "{} leaves out the user's message; give a Jinja template, such as a chat_template.jinja",
         label);
  }
  const auto outline = std::make_shared<ScratchFolder>("template");
  lay_over(outline->path());
  job.phases.push_back({.run = [&job, lay_over, outline] { lay_over(job.work->step("template", {}).path()); }});
}

}  // namespace

void merge(Job& job) {
  if (job.options.adapter) {
    merge_adapter(job);
  } else {
    job.stray_tensor = job.files().stray_tensor();
  }
  if (job.options.chat_template) replace_chat_template(job);
}

}  // namespace bitsmith
