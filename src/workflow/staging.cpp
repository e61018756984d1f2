#include "workflow/staging.h"

#include "base/log.h"
#include "base/safe_write.h"

namespace bitsmith {

namespace {

void move_model_files(const fs::path& from, const fs::path& to) {
  for (const std::string& name : staged_files(from)) {
    fs::create_directories((to / name).parent_path());
    move_file(from / name, to / name);
  }
}

}  // namespace

void Staging::start(const std::string& job) {
  delivered_ = output_.finish_earlier_run(job);
  if (!delivered_ && !fs::exists(folder())) output_.clear();
  fs::create_directories(folder());
  // A delivery that was cut short.
  if (!delivered_) move_model_files(output_.work(), model());
}

bool Staging::has_model(const std::string& key) {
  if (delivered_) return true;
  const fs::path record = folder() / "model-key";
  if (fs::exists(record) && read_file(record, 1 << 20) == key && fs::exists(model() / kConfigName)) return true;
  if (fs::exists(model() / kConfigName))
    warn("dropping the weights saved in {}: the job has changed", model().string());
  fs::remove(record);
  fs::remove_all(model());
  write_file(record, key);
  return false;
}

void Staging::deliver() {
  if (delivered_) return;
  move_model_files(model(), output_.work());
  output_.commit();
  delivered_ = true;
}

}  // namespace bitsmith
