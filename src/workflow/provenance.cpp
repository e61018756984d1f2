#include "workflow/provenance.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/utf8.h"
#include "base/version.h"
#include "checkpoint/side_files.h"
#include "corpus/text_file.h"

namespace bitsmith {

namespace {

std::string file_sha256(const fs::path& path) {
  constexpr int64_t kPiece = 1 << 20;
  const File file(path, File::Open::kRead);
  std::string piece;
  Sha256 hash;
  for (int64_t place = 0, size = file.size(); place < size; place += kPiece) {
    check_interrupt();
    piece.resize(std::min(kPiece, size - place));
    file.read_at(place, piece.data(), std::ssize(piece));
    hash.add(piece);
  }
  return hash.finish();
}

// A file that is not text is refused at its first bytes, and not after gigabytes of hashing.
std::string text_sha256(const fs::path& path) {
  TextFile(path).peek();
  return file_sha256(path);
}

// Empty if there is none that can be read: a model is scored all the same.
Json read_provenance(const fs::path& folder) {
  std::error_code absent;
  if (!fs::is_regular_file(folder / kProvenanceName, absent)) return Json::object();
  try {
    if (Json json = read_json(folder / kProvenanceName); json.is_object()) return json;
  } catch (const Error& error) {
    warn("{}", error.what());
  }
  return Json::object();
}

bool has_same_bytes(const Json& recorded, const fs::path& file) {
  if (!fs::is_regular_file(file)) return false;
  return std::ranges::any_of(recorded, [&](const Json& entry) {
    return entry.is_object() && entry.value("bytes", Json()) == fs::file_size(file) &&
           entry.value("sha256", Json()) == text_sha256(file);
  });
}

bool names_calibration_file(const Json& command, const fs::path& file) {
  bool listing = false;
  for (const Json& word : command) {
    if (!word.is_string()) continue;
    const auto& text = word.get_ref<const std::string&>();
    if (text.starts_with("--")) listing = text == "--calibration";
    if (listing && text == file.filename().string()) return true;
  }
  return false;
}

}  // namespace

std::string published_path(const std::string& path, std::span<const std::string> others) {
  const auto spelled = [](const std::string& name) {
    const fs::path whole = fs::absolute(name).lexically_normal();
    return (whole.has_filename() ? whole : whole.parent_path()).generic_string();
  };
  const std::string whole = spelled(path);
  size_t start = whole.rfind('/');
  for (const std::string& name : others) {
    const std::string other = name.empty() ? whole : spelled(name);
    while (other != whole && start > 0 && other.ends_with(whole.substr(start))) start = whole.rfind('/', start - 1);
  }
  return repair_utf8(whole.substr(start + 1));
}

Json text_files_json(std::span<const std::string> files, std::span<const std::string> all) {
  Json list = Json::array();
  for (const std::string& file : files) {
    if (!fs::is_regular_file(file)) continue;
    list.push_back(
        {{"name", published_path(file, all)}, {"bytes", fs::file_size(file)}, {"sha256", text_sha256(file)}});
  }
  return list;
}

Json provenance_record(const QuantizeJob& job, const Source& source, std::span<const std::string> command) {
  constexpr int kProvenanceVersion = 1;
  Json record;
  record["version"] = kProvenanceVersion;
  record["bitsmith"] = version();
  record["source"] = source.published_name();
  if (const std::optional<HubSnapshot> hub = source.hub_origin()) record["source_revision"] = hub->commit;
  if (const std::optional<Lora>& lora = source.adapter()) {
    record["adapter"] = {{"name", published_path(job.adapter.value(), {&job.source, 1})},
                         {"sha256", file_sha256(lora->weights_path())}};
  }
  if (job.repo) record["repo"] = *job.repo;
  if (job.base_model) record["base_model"] = *job.base_model;
  record["command"] = std::vector(command.begin(), command.end());
  if (!job.calibration.empty()) record[kCalibrationFilesKey] = text_files_json(job.calibration, job.calibration);
  return record;
}

bool is_same_text_file(const fs::path& a, const fs::path& b) {
  if (!fs::is_regular_file(a) || !fs::is_regular_file(b)) return a == b;
  return fs::file_size(a) == fs::file_size(b) && text_sha256(a) == text_sha256(b);
}

bool is_own_build(const fs::path& folder) {
  std::error_code absent;
  return fs::is_regular_file(folder / kProvenanceName, absent);
}

void warn_of_calibration_text(const std::string& model, const fs::path& folder, std::span<const std::string> files) {
  constexpr const char* kAdvice = "its figures flatter it; score text that it never saw";
  const Json provenance = read_provenance(folder);
  // Builds of earlier versions have only the names.
  const bool has_hashes = provenance.contains(kCalibrationFilesKey);
  for (const std::string& file : files) {
    if (has_hashes && has_same_bytes(provenance[kCalibrationFilesKey], file)) {
      warn("{} was calibration text of {}, so {}", file, model, kAdvice);
    } else if (!has_hashes && names_calibration_file(provenance.value("command", Json()), file)) {
      warn("{} has the name of a calibration text of {}; if it is that text, {}", file, model, kAdvice);
    }
  }
}

}  // namespace bitsmith
