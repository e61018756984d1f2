#include "corpus/arrow_rows.h"

#include <cstdlib>

#include "base/error.h"
#include "base/markup.h"
#include "base/utf8.h"

namespace bitsmith {

extern const char* const kArrowRowsScript;

namespace {

std::string& default_python() {
  static std::string interpreter = "python3";
  return interpreter;
}

}  // namespace

bool is_arrow_file(const File& file) {
  constexpr int64_t kSmallest = 12;
  std::error_code unknown;
  if (!fs::is_regular_file(file.path(), unknown) || file.size() < kSmallest) return false;
  std::string start(kSmallest, '\0');
  file.read_at(0, start.data(), kSmallest);
  // Prose may start with "PAR1" too, but has no control byte after it.
  const auto is_binary = [&](size_t place) {
    return static_cast<unsigned char>(start[place]) < ' ' && start[place] != '\n' && start[place] != '\r' &&
           start[place] != '\t';
  };
  return (start.starts_with("PAR1") && is_binary(4)) || (start.starts_with("ARROW1") && is_binary(6)) ||
         start.starts_with("\xFF\xFF\xFF\xFF");
}

void set_default_python(std::string interpreter) { default_python() = std::move(interpreter); }

ArrowRows::ArrowRows(const File& file) : name_(file.path().string()) {
  const char* named = std::getenv("BITSMITH_PYTHON");
  interpreter_ = named != nullptr && *named != '\0' ? named : default_python();
  // With -c, Python would import from the working folder first, and that may be a model's.
  constexpr const char* kStart = "import sys; sys.path[:] = filter(None, sys.path); exec(sys.argv[1])";
  try {
    python_.emplace(std::vector<std::string>{interpreter_, "-c", kStart, kArrowRowsScript}, file);
  } catch (const Error& error) {
    ask_for_pyarrow(error.what());
  }
}

void ArrowRows::ask_for_pyarrow(std::string_view cause) const {
  const std::string words[] = {interpreter_, "-m", "pip", "install", "pyarrow>=20"};
  fail(ErrorKind::kInput,
       "{} is a Parquet or Arrow file, which needs pyarrow ({}); run {}, or name another Python in BITSMITH_PYTHON",
       name_, cause, shell_command(words));
}

void ArrowRows::finish() {
  constexpr int kNoPyarrow = 3;
  const std::optional<Subprocess::Failure> failure = python_->finish();
  if (!failure) return;
  if (failure->status == kNoPyarrow) ask_for_pyarrow(interpreter_ + " lacks it");
  fail(ErrorKind::kInput, "{}: pyarrow cannot read this Parquet or Arrow file ({}); fetch it again", name_,
       repair_utf8(failure->message));
}

}  // namespace bitsmith
