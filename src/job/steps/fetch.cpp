#include "base/units.h"
#include "job/agreement.h"
#include "job/option_rules.h"
#include "job/steps/steps.h"
#include "store/result_cache.h"

namespace bitsmith {

namespace {

std::string contents_of(const Job& job, const fs::path& folder) {
  const std::string stamps = model_identity(folder);
  const ResultCache cache(job.cache_folder());
  if (const std::optional<std::string> known = cache.load_bytes("contents " + stamps)) return *known;
  const std::string contents = content_identity(folder, job.backend.pool());
  cache.save_bytes("contents " + stamps, contents);
  return contents;
}

// A change of permissions or a backup's hard link must not cost hours, so slow work goes by the contents.
std::string identity_for(const Job& job, const fs::path& folder) {
  return job.calibrates || job.plans() || job.options.adapter ? contents_of(job, folder) : model_identity(folder);
}

}  // namespace

void fetch(Job& job) {
  constexpr int64_t kDownloadRate = 50'000'000;
  const Options& options = job.options;
  job.needs.download_bytes = job.source.emplace(*options.source, *options.revision).download_bytes() +
                             job.scored.emplace(*options.models).download_bytes();
  if (options.writer) job.needs.download_bytes += job.writer.emplace(*options.writer, "main").download_bytes();
  const int64_t bytes = job.needs.download_bytes;
  job.phases.push_back({.name = bytes > 0 ? "download" : "",
                        .detail = fmt::format("{} at {}/s", format_size(bytes), format_size(kDownloadRate)),
                        .work = {.waiting = real(bytes) / kDownloadRate},
                        .run = [&job, &options] {
                          job.source->download(job.inputs);
                          if (job.writer) job.writer->download(job.inputs);
                          job.scored->download(job.inputs);
                          check_result_files(job);
                          job.source_key = identity_for(job, job.source->folder());
                          if (options.adapter) job.source_key += identity_for(job, *options.adapter);
                          if (job.writer) job.writer_key = identity_for(job, job.writer->folder());
                          if (job.team().size() == 1) return;
                          // Each rank has a copy, with stamps of its own.
                          agree_on(job.team(), "source", contents_of(job, job.source->folder()));
                          if (options.adapter) agree_on(job.team(), "adapter", contents_of(job, *options.adapter));
                          agree_on_scored_models(job);
                        }});
}

}  // namespace bitsmith
